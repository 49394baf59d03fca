"""Our path through a model against the model's own forward, with the probes that choose it."""

import random

import pytest
import torch
import transformers as hf

from rlhf.batch import Example, Sequence
from rlhf.fast import probes
from rlhf.flags.groups import TuningFlags
from rlhf.messages import UserError
from rlhf.model import Policy, Reference
from rlhf.pretrained import load_critic, load_frozen, load_policy
from tests import tiny

EXAMPLES = [
    Example(
        [Sequence.join([3, 4, 0, 5], [6, 7, 0]), Sequence.join([3, 4, 0, 5], [6, 9, 8, 7, 2, 0])]
    ),
    Example([Sequence([9, 8, 7, 0, 6, 5, 0], [False, True, True, True, False, True, True])]),
    Example([Sequence.join([2], [0])]),
]
PADDED = {"bloom", "gemma2", "lfm2"}
if not hf.GPTJModel.is_backend_compatible():  # as in transformers 5.17
    PADDED.add("gptj")


def flags_of(folder, dtype="float32", **flags):
    flags = {"torch_dtype": dtype, "device": "cpu", "max_length": 64} | flags
    return TuningFlags(model_name_or_path=str(folder), **flags)


def policy_from(folder, dtype="float32", **flags):
    return load_policy(flags_of(folder, dtype, **flags), hf.AutoTokenizer.from_pretrained(folder))


def own_scores(net, temperature=1.0):
    logps, entropies = [], []
    for s in (sequence for example in EXAMPLES for sequence in example.sequences):
        ids = torch.tensor(s.ids)
        softmax = torch.distributions.Categorical(
            logits=net(ids[None]).logits[0, :-1] / temperature
        )
        logps.append(softmax.log_prob(ids[1:])[s.is_answer[1:]])
        entropies.append(softmax.entropy()[s.is_answer[1:]])
    return torch.cat(logps), torch.cat(entropies)


def assert_same_as(policy, net):
    out, (logp, entropy) = policy(policy.collate(EXAMPLES), 0.7, entropy=True), own_scores(net, 0.7)
    torch.testing.assert_close((out.logp, out.entropy), (logp, entropy), atol=1e-5, rtol=1e-5)
    upstream = torch.linspace(-2, 1, len(logp))
    grads = [
        torch.autograd.grad(
            x, [p for p in model.parameters() if p.requires_grad], upstream, materialize_grads=True
        )
        for x, model in ((out.logp, policy.net), (logp, net))
    ]
    torch.testing.assert_close(*grads, atol=5e-5, rtol=1e-4)


@pytest.mark.parametrize("family", [name for name in tiny.FAMILIES if name != "bert"])
def test_logprobs_and_gradients_equal_the_models_own(saved, family):
    policy = policy_from(saved(family))
    assert policy.transform is not None and policy.packed == (family not in PADDED)
    assert_same_as(policy, hf.AutoModelForCausalLM.from_pretrained(saved(family)))


@pytest.mark.parametrize("flag", [{"fused_logprobs": False}, {"gradient_checkpointing": True}])
def test_memory_flags_change_nothing(saved, flag):
    assert_same_as(policy_from(saved(), **flag), hf.AutoModelForCausalLM.from_pretrained(saved()))


def test_an_adapted_head_stays_on_the_fused_path(saved):
    policy = policy_from(saved("phi"), use_peft=True, target_modules=["lm_head", "q_proj"])
    torch.nn.init.normal_(policy.net.lm_head.lora_B.weight, std=0.1)
    assert policy.transform is not None
    assert_same_as(policy, policy.net)


def test_an_unknown_transform_falls_back_to_the_models_logits():
    def bend(module, inputs, output):
        output.logits = output.logits.sin()

    policy = Policy(tiny.model("llama"), torch.float32)
    policy.net.register_forward_hook(bend)
    policy.transform = probes.find_transform(policy)
    assert policy.transform is None and probes.pack_if_exact(policy) is None
    assert_same_as(policy, policy.net)


@pytest.mark.parametrize("family", ["llama", "lfm2", "gpt2"])
def test_the_probes_reach_the_same_verdict_in_bf16(saved, family):
    policy = policy_from(saved(family), "bfloat16")
    assert policy.transform is not None and policy.packed == (family not in PADDED)


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_sequence_does_not_see_its_neighbour(family, implementation):
    policy = Policy(tiny.model(family), torch.float32)
    policy.net.set_attn_implementation(implementation)
    probes.pack_if_exact(policy)
    assert policy.packed == (implementation == "sdpa")  # or a leak would hide behind the fallback
    b = Example([Sequence.join([5], [6, 7])])
    alone = policy(policy.collate([b])).logp
    for a in ([1, 2, 3], [9, 9, 9, 9]):
        beside = policy(policy.collate([Example([Sequence.join(a, [4])]), b])).logp
        assert len(beside) == 3
        torch.testing.assert_close(beside[1:], alone, atol=1e-5, rtol=0)


@pytest.mark.parametrize("include_prompt", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "bloom", "mistral", "lfm2"])
def test_a_frozen_model_scores_the_policys_batch(saved, family, include_prompt):
    """Mistral's window is shorter than these sequences, and the last two never pack."""
    args, policy = flags_of(saved("llama")), policy_from(saved("llama"))
    teacher, batch = (
        load_frozen(args, saved(family), policy),
        policy.collate(EXAMPLES, include_prompt),
    )
    net = hf.AutoModelForCausalLM.from_pretrained(saved(family))
    out = teacher(batch, 0.7, logits=True)
    assert batch.packing and not out.logits.requires_grad
    torch.testing.assert_close(out.logp[batch.is_answer], own_scores(net, 0.7)[0])
    torch.testing.assert_close(out.logits, net.lm_head(out.hidden) / 0.7)
    torch.testing.assert_close(teacher(batch, 0.7).logp, out.logp)


@pytest.mark.parametrize("load", [load_frozen, load_critic])
def test_a_second_model_of_another_vocabulary_is_refused(saved, tmp_path, load):
    other = tiny.save(tmp_path, tok=tiny.tokenizer("pieces"))
    with pytest.raises(UserError, match="another vocabulary"):
        load(flags_of(saved()), other, policy_from(saved()))


def test_a_critic_starts_as_the_reward_model(saved):
    folder, policy = saved("llama", ("score",)), policy_from(saved())
    critic = load_critic(flags_of(saved()), folder, policy)
    values = critic(policy.collate([Example([Sequence.join([3, 4], [5, 6, 7])])]))
    judge = hf.AutoModelForSequenceClassification.from_pretrained(folder)
    want = [judge(torch.arange(3, end)[None]).logits[0, 0] for end in (5, 6, 7)]
    torch.testing.assert_close(values, torch.stack(want))
    assert all(p.requires_grad for p in critic.parameters())


@pytest.mark.parametrize("seed", range(6))
def test_neighbouring_answers_to_one_prompt_read_it_once(saved, seed):
    rng, policy = random.Random(seed), policy_from(saved("llama"))
    prompts = [[first, *rng.choices(range(9), k=rng.randint(15, 40))] for first in (1, 2)]
    answers = [[7], [7], [7, 8], *(rng.choices(range(3), k=rng.randint(1, 5)) for _ in range(3))]
    examples = [Example([Sequence.join(p, a)]) for p in prompts for a in rng.sample(answers, 6)]
    batch = policy.collate(examples)
    assert batch.input_ids.numel() <= sum(map(len, prompts)) + 2 * sum(map(len, answers))
    got = policy(batch).logp
    want = torch.cat([policy(policy.collate([example])).logp for example in examples])
    torch.testing.assert_close(got, want)
    weights, upstream = list(policy.parameters()), torch.randn_like(want)
    grads = [torch.autograd.grad(x, weights, upstream) for x in (got, want)]
    torch.testing.assert_close(*grads, atol=5e-5, rtol=1e-4)


def test_an_encoder_is_no_policy(saved):
    with pytest.raises(UserError, match="causal language model"):
        policy_from(saved("bert"))
    assert not probes.is_causal(Policy(tiny.model("bert"), torch.float32))


def test_the_reference_stays_put_and_copies_only_what_trains(saved):
    policy = policy_from(saved(), num_layers_unfrozen=1)
    reference, batch = Reference(policy), policy.collate(EXAMPLES)
    before = policy(batch).logp
    assert {name.split(".")[3] for name in reference.weights if ".h." in name} == {"1"}
    assert not any("wte" in name for name in reference.weights)
    policy.net.transformer.h[1].mlp.c_fc.weight.data += 0.1 * torch.randn(32, 128)
    assert torch.equal(reference(batch).logp, before) and not torch.allclose(
        policy(batch).logp, before
    )
