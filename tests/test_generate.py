import functools
import itertools
import random

import numpy as np
import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer, models
from tokenizers import decoders as text_decoders
from torch.utils._python_dispatch import TorchDispatchMode

from rlhf import noise
from rlhf.fast import decoders, probes
from rlhf.fast.decoders import PackedDecoder, PaddedDecoder
from rlhf.fast.layers import decoding_weights
from rlhf.fast.memory import cache_bytes
from rlhf.fast.scheduler import cached_decode
from rlhf.generate import (
    Completion,
    Sampling,
    draw,
    generate,
    next_token_probs,
    predict,
)
from rlhf.heads import ILQLHeads
from rlhf.lora import LoRA, is_linear
from rlhf.messages import UserError
from rlhf.model import Policy
from rlhf.run.logs.rollout_log import token_pieces
from rlhf.text import added_text, stop_filter, trim_at_stop
from tests import golden, tiny
from tests.run.test_rollouts import with_byte_fallback
from tests.test_model import PADDED, policy_from

TOKENIZER = tiny.tokenizer()
PROMPTS = [[5, 6, 7], list(range(20, 32)), [9]]


def sample(policy, prompts, sampling, steer=None, seeds=None):
    seeds = seeds or [[sum(prompt)] for prompt in prompts]
    return generate(policy, TOKENIZER, prompts, seeds, sampling, steer)


def forced(ids):
    """A steer that makes the model say exactly this."""
    remaining = iter(ids)
    return lambda logits, _: torch.full_like(logits, -1e9).index_fill(
        1, torch.tensor(next(remaining)), 0
    )


def test_stop_strings_golden():
    file = golden.load("stop_trim")
    for case in file["cases"]:
        assert trim_at_stop(case["input"], file["stops"]) == case["expected"]


@pytest.mark.parametrize("family", [name for name in tiny.FAMILIES if name != "bert"])
def test_greedy_decoding_equals_generate(saved, family):
    net, want = hf.AutoModelForCausalLM.from_pretrained(saved(family)), []
    for prompt in map(torch.tensor, PROMPTS):
        mask = torch.ones_like(prompt)[None]
        out = net.generate(
            prompt[None], attention_mask=mask, max_new_tokens=6, do_sample=False, eos_token_id=-1
        )
        want.append(out[0, len(prompt) :].tolist())
    end = want[0][1]  # a row that ends early must leave the others as they were
    want = [ids[: ids.index(end) + 1] if end in ids else ids for ids in want]
    got = sample(policy_from(saved(family)), PROMPTS, Sampling(6, [end], temperature=0))
    assert [completion.ids for completion in got] == want
    assert [completion.ended for completion in got] == [end in ids for ids in want]


@pytest.mark.parametrize("beta", [None, 0, 4])
def test_a_sample_does_not_depend_on_its_neighbours(saved, beta):
    policy, sampling = policy_from(saved()), Sampling(12, list(range(20)))
    heads = ILQLHeads(policy.hidden_size, policy.vocab_size, True)
    steer = None if beta is None else functools.partial(heads.steer, beta=beta)
    together = sample(policy, PROMPTS, sampling, steer)
    assert together == [sample(policy, [prompt], sampling, steer)[0] for prompt in PROMPTS]
    assert (together == sample(policy, PROMPTS, sampling)) == (not beta)


@pytest.mark.parametrize("family", ["gpt2", "llama", "bloom"])
@pytest.mark.parametrize("seed", range(3))
def test_a_loaded_policy_samples_what_the_plain_loop_does(saved, family, seed):
    rng, loaded = random.Random(seed), policy_from(saved(family))
    bare = Policy(hf.AutoModelForCausalLM.from_pretrained(saved(family)), torch.float32)
    assert loaded.fast_decode and not bare.fast_decode
    prompts = [rng.choices(range(2, 300), k=rng.randint(1, 12)) for _ in range(9)]
    sampling = Sampling(12, list(range(10)), 0.8, rng.choice([0, 50]), 0.95, ["e", "a "])
    inputs = (TOKENIZER, prompts, [[seed, i] for i in range(9)], sampling)
    assert generate(loaded, *inputs, batch_size=4) == generate(bare, *inputs, batch_size=5)


def test_draws_follow_the_softmax():
    logits, reference = (
        torch.tensor([[1.0, 0.0, -1.0, 0.5, -9e9]]),
        torch.tensor([0.1, 0.2, 0.3, 0.4]),
    )
    probs, n = next_token_probs(logits, 1.0, 0, 1.0)[0], 20_000
    tokens = draw(probs.expand(n, -1), [next(noise.counters([i])) for i in range(n)])
    counts, want = torch.bincount(tokens, minlength=5), logits[0].softmax(0)
    assert ((counts / n - want).abs() <= 4 * (want * (1 - want) / n).sqrt()).all()
    log_ratio = (want[:4] / reference).log()
    assert (
        abs(log_ratio[tokens].mean() - want[:4] @ log_ratio) < 4 * log_ratio[tokens].std() / n**0.5
    )


@pytest.mark.parametrize("seed", range(5))
def test_temperature_top_k_and_top_p_match_transformers(seed):
    torch.manual_seed(seed)
    logits = want = 2 * torch.randn(3, 40)
    for warper in (
        hf.TemperatureLogitsWarper(0.7),
        hf.TopKLogitsWarper(9),
        hf.TopPLogitsWarper(0.8),
    ):
        want = warper(None, want)
    got = next_token_probs(logits, 0.7, 9, 0.8)
    torch.testing.assert_close(got / got.sum(1, keepdim=True), want.softmax(1))


def test_a_stop_string_ends_a_sample_but_not_from_the_prompt(saved):
    policy, sampling = policy_from(saved()), Sampling(20, [0], stop_sequences=["Human:"])
    said, prompt = TOKENIZER.encode("ok\nHuman:"), TOKENIZER.encode("Human: hello")
    [completion] = sample(policy, [prompt], sampling, forced(said + TOKENIZER.encode(" more")))
    assert (completion.ids, completion.text, completion.ended) == (said, "ok", True)
    [completion] = sample(policy, [prompt], sampling, forced([0]))
    assert (completion.ids, completion.text, completion.ended) == ([0], "", True)


def test_the_sampled_ids_are_kept(saved):
    ids = [*TOKENIZER.encode("he"), *TOKENIZER.encode("llo"), 0]
    [completion] = sample(policy_from(saved()), [[5]], Sampling(9, [0]), forced(ids))
    assert completion.text == "hello" and completion.ids == ids != [*TOKENIZER.encode("hello"), 0]


def test_decoding_in_bf16_leaves_the_weights_alone(saved):
    policy = policy_from(saved(), "bfloat16")
    before = {name: x.clone() for name, x in policy.state_dict().items()}
    sample(policy, PROMPTS, Sampling(2, []))
    torch.testing.assert_close(policy.state_dict(), before, rtol=0, atol=0)


def decoder_for(policy, length=30):
    with torch.no_grad(), decoding_weights(policy):
        return decoders.choose_decoder(policy, length)


@pytest.mark.parametrize("family", [name for name in tiny.FAMILIES if name != "bert"])
def test_a_model_that_packs_gets_our_cache(saved, family):
    want = PaddedDecoder if family in PADDED else PackedDecoder
    assert decoder_for(policy_from(saved(family))) is want


@pytest.mark.parametrize("direct", [True, False], ids=["cpu", "gpu"])
@pytest.mark.parametrize("family", ["mistral", "gemma3"])
def test_our_cache_serves_beyond_a_sliding_window(tmp_path, family, direct):
    mixed = {"layer_types": ["sliding_attention", "full_attention"]} if family == "gemma3" else {}
    folder = tiny.save(tmp_path, family, sliding_window=5, **mixed)
    policy, net = policy_from(folder), hf.AutoModelForCausalLM.from_pretrained(folder)
    assert decoder_for(policy, 30) is PackedDecoder
    decoder, sequences = PackedDecoder(policy, 4, 30), [*PROMPTS, [*PROMPTS[1][:9], 7]]
    decoder.direct = direct
    with torch.no_grad():
        logits, _ = decoder.prefill(sequences)
        for token in range(40, 48):
            want = torch.stack([net(torch.tensor([s])).logits[0, -1] for s in sequences])
            torch.testing.assert_close(logits, want, atol=1e-4, rtol=1e-4)
            sequences = [[*s, token] for s in sequences]
            logits, _ = decoder.decode_step(torch.full((4,), token))


def test_a_window_that_the_layers_do_not_pass_on_is_left_to_the_model(saved, capsys):
    policy = policy_from(saved("llama", sliding_window=8))  # Llama ignores this setting
    assert [decoder_for(policy, n) for n in (8, 9)] == [PackedDecoder, PaddedDecoder]
    assert "past 8 tokens" in capsys.readouterr().err


def test_the_noise_is_splitmix64():
    """The first outputs of the reference implementation, seeded with 0."""
    got = noise.splitmix64(torch.tensor([1, 2, 3])).numpy().astype(np.uint64).tolist()
    assert got == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    e = noise.exponential(torch.tensor([next(noise.counters([i])) for i in range(200)]), 500)
    quantiles = 1 - e.flatten().sort().values.neg().exp()
    assert (quantiles - torch.linspace(0, 1, e.numel())).abs().max() < 2 / e.numel() ** 0.5
    assert next(noise.counters([1, 2])) != next(noise.counters([1, 2, 0]))


@pytest.mark.parametrize("kind", ["bytes", "pieces", "fallback"])
def test_no_token_that_completes_a_stop_string_is_filtered_out(kind):
    made = {"bytes": tiny.tokenizer, "fallback": with_byte_fallback}
    tokenizer, rng = made.get(kind, lambda: tiny.tokenizer(kind))(), random.Random(0)
    ids = tokenizer.encode("the dog said: é 猫🙂\n\nHuman: good film", add_special_tokens=False)
    texts = [added_text(tokenizer, [], ids[:n]) for n in range(len(ids) + 1)]
    for start in rng.choices(range(len(texts[-1])), k=200):
        stop = texts[-1][start : start + rng.randint(1, 8)]
        first = next(n for n, text in enumerate(texts) if stop in text)
        assert stop_filter(tokenizer, stop)(ids[first - 1]), stop
    assert sum(map(stop_filter(tokenizer, "\n\nHuman:"), range(len(tokenizer)))) < 9


UNUSUAL = {
    "mamba": {"hidden_size": 16, "state_size": 4, "num_hidden_layers": 2},
    "rwkv": {"hidden_size": 16, "num_hidden_layers": 2},
    "minimax": tiny.LLAMA | {"head_dim": 8, "num_local_experts": 2, "block_size": 4},
}


@pytest.mark.parametrize("family", UNUSUAL)
def test_models_with_unusual_state_are_sampled_from_their_own_logits(monkeypatch, family):
    monkeypatch.setitem(tiny.FAMILIES, family, UNUSUAL[family])
    net, seen = tiny.model(family), []
    policy = Policy(net, torch.float32)
    policy.fast_decode = cached_decode
    got = sample(policy, PROMPTS, Sampling(4, []), lambda z, _: seen.append(z) or z)
    for prompt, completion, logits in zip(PROMPTS, got, torch.stack(seen, 1), strict=True):
        want = net(torch.tensor([prompt + completion.ids]), use_cache=False).logits[0, -5:-1]
        torch.testing.assert_close(logits, want, atol=1e-4, rtol=1e-4)


def test_a_cache_that_the_model_ignores_is_found_out(saved, monkeypatch, capsys):
    want = sample(policy_from(saved("bloom")), PROMPTS, Sampling(5, []))
    monkeypatch.setattr(decoders, "cache_keyword", lambda _: "swallowed")
    assert sample(policy_from(saved("bloom")), PROMPTS, Sampling(5, [])) == want
    assert "samples without any cache" in capsys.readouterr().err


@pytest.mark.parametrize("family", ["llama", "bloom"])
@pytest.mark.parametrize("seed", range(6))
def test_reused_places_and_steps_ahead_change_no_sample(saved, monkeypatch, family, seed):
    rng, policy = random.Random(seed), policy_from(saved(family))
    distinct = [rng.choices(range(2, 300), k=rng.randint(1, 12)) for _ in range(5)]
    prompts, seeds = rng.choices(distinct, k=13), [[seed, i] for i in range(13)]
    sampling = Sampling(rng.randint(1, 20), list(range(25)), stop_sequences=["e", "a"])
    alone = [
        sample(policy, [p], sampling, seeds=[s])[0] for p, s in zip(prompts, seeds, strict=True)
    ]
    monkeypatch.setattr("rlhf.fast.decoders.PREFILL_TOKENS", {"cpu": 15})
    monkeypatch.setattr("rlhf.fast.scheduler.STEPS_AHEAD", {"cpu": rng.choice([1, 3, 8])})
    size = rng.randint(2, 9)
    assert generate(policy, TOKENIZER, prompts, seeds, sampling, batch_size=size) == alone


def test_a_prompt_is_read_once_and_a_finished_sample_costs_nothing(saved):
    policy, read = policy_from(saved("llama")), []
    decoder_for(policy)
    policy.net.model.norm.register_forward_hook(lambda _, x, y: read.append(y.shape[:2].numel()))
    prompts, sampling = [PROMPTS[1]] * 8 + [PROMPTS[0]] * 8, Sampling(30, list(range(40)))
    got = sample(policy, prompts, sampling, seeds=[[i] for i in range(16)])
    lengths = [len(completion.ids) for completion in got]
    assert min(lengths) < max(lengths) and sum(read) == 12 + 3 + sum(lengths) - 16

    read.clear()
    generate(policy, TOKENIZER, prompts, [[i] for i in range(16)], sampling, batch_size=4)
    assert len(read) < sum(max(lengths[i : i + 4]) for i in range(0, 16, 4))  # fixed batches' steps


@pytest.mark.parametrize("batch_size", [3, 8, 24])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_samples_share_a_place_until_they_part_and_are_as_if_alone(saved, family, batch_size):
    policy, rows = policy_from(saved(family)), []
    prompts, seeds = [p for p in PROMPTS for _ in range(8)], [[i] for i in range(24)]
    sampling = Sampling(6, list(range(20)), top_k=2)
    alone = [
        sample(policy, [p], sampling, seeds=[s])[0] for p, s in zip(prompts, seeds, strict=True)
    ]

    def count(_, ids):
        if ids[0].shape[1] == 1:  # a decode step, or the prefill of the one short prompt
            rows.append(len(ids[0]))

    policy.net.get_input_embeddings().register_forward_pre_hook(count)
    assert generate(policy, TOKENIZER, prompts, seeds, sampling, batch_size=batch_size) == alone
    pairs = zip(prompts, alone, strict=True)
    prefixes = [(*p, *c.ids[:n]) for p, c in pairs for n in range(1, len(c.ids))]
    assert len(set(prefixes)) < len(prefixes)
    if batch_size == 24:
        assert sum(rows) == len(set(prefixes))


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_an_adapter_is_merged_for_decoding_alone(saved, family):
    policy = policy_from(saved(family), use_peft=True, target_modules=["all", "lm_head"])
    for name, weight in policy.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.05)
    seen = []
    [got] = sample(policy, PROMPTS[:1], Sampling(4, []), lambda z, _: seen.append(z) or z)
    assert not any("forward" in vars(m) for m in policy.modules() if isinstance(m, LoRA))
    want = policy.net(torch.tensor([PROMPTS[0] + got.ids])).logits[0, -5:-1]
    torch.testing.assert_close(torch.cat(seen), want, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_in_bf16_the_sampler_sees_an_adapter_too_small_to_survive_merging(saved, family):
    policy = policy_from(saved(family), "bfloat16", use_peft=True)
    layers = [layer for layer in policy.modules() if isinstance(layer, LoRA)]
    for layer in layers:
        torch.nn.init.normal_(layer.lora_B.weight, std=1e-4)
    with torch.no_grad():
        inputs = [torch.randn(2000, layer.lora_A.in_features).bfloat16() for layer in layers]
        with policy.autocast():
            trained = [layer(x) for layer, x in zip(layers, inputs, strict=True)]
        with decoding_weights(policy):
            sampled = [layer(x) for layer, x in zip(layers, inputs, strict=True)]
        for layer, x, got, in_training in zip(layers, inputs, sampled, trained, strict=True):
            assert (got == in_training).float().mean() > 0.99
            layer.base.weight.copy_(layer.merged_weight())
            with policy.autocast():
                assert (layer.base(x) == in_training).float().mean() < 0.95


@pytest.mark.parametrize("targets", [["all", "lm_head"], ["q_proj", "v_proj"]])
def test_fused_adapters_give_each_layer_its_own_output_in_any_order(saved, targets):
    flags = {"use_peft": True, "target_modules": targets}
    policy, rng = (
        policy_from(saved("llama", attention_bias=True), "bfloat16", **flags),
        random.Random(0),
    )
    layers = [layer for layer in policy.modules() if isinstance(layer, LoRA)]
    for layer in layers:
        torch.nn.init.normal_(layer.lora_B.weight, std=0.1)
        if layer.bias is not None:
            torch.nn.init.normal_(layer.bias, std=0.1)
    inputs = {
        x.lora_A.in_features: torch.randn(2, 3, x.lora_A.in_features).unbind() for x in layers
    }
    calls = [(x, rng.choice(inputs[x.lora_A.in_features])) for x in rng.choices(layers, k=100)]
    with torch.no_grad():
        with policy.autocast():
            wanted = [layer(x).float() for layer, x in calls]
        with decoding_weights(policy):
            for (layer, x), want in zip(calls, wanted, strict=True):
                assert (layer(x) - want).norm() < 0.02 * want.norm()


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_a_completion_keeps_the_log_probs_that_it_was_drawn_with(saved, family):
    policy = policy_from(saved(family))
    for prompt, got in zip(PROMPTS, sample(policy, PROMPTS, Sampling(5, [], 0.7)), strict=True):
        logits = policy.net(torch.tensor([prompt + got.ids])).logits[0, -6:-1]
        want = (logits / 0.7).log_softmax(-1)[range(5), got.ids]
        assert got.logp == pytest.approx(want.tolist(), abs=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma3"])
def test_weights_are_copied_only_if_they_fit_beside_the_cache(saved, monkeypatch, family):
    policy = policy_from(saved(family), "bfloat16")
    with torch.no_grad(), decoding_weights(policy):
        decoder = PackedDecoder(policy, 64, 1000)
        decoder.direct = False  # as on a GPU, where the whole cache is made at once
        decoder.prefill(PROMPTS)
    size = sum(x.nbytes for pair in decoder.cache.values() for x in pair)
    assert cache_bytes(policy, 64 * 1000) == size

    def copies(free):
        monkeypatch.setattr("rlhf.fast.layers.free_bytes", lambda _: free)
        with torch.no_grad(), decoding_weights(policy, 64 * 1000):
            return sum("forward" in vars(x) and is_linear(x) for x in policy.modules())

    assert copies(size) == 1 < copies(2 * size)  # the head is always copied


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_the_cache_is_in_the_compute_type(saved, family):
    policy = policy_from(saved(family), "bfloat16")
    with torch.no_grad(), decoding_weights(policy):
        decoder = decoders.choose_decoder(policy, 30)(policy, 3, 30)
        decoder.direct = False  # as on a GPU
        decoder.prefill(PROMPTS)
        decoder.decode_step(torch.arange(3))
    if family == "llama":
        stored = [x for pair in decoder.cache.values() for x in pair]
    else:
        stored = [x for layer in decoder.cache.layers for x in (layer.keys, layer.values)]
    assert [x.dtype for x in stored] == [torch.bfloat16] * 4


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels, self.waits = 0, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.kernels += not op.is_view
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags):
            self.waits += [op] * (op is not torch.ops.aten.index.Tensor)  # only a mask would wait
        return op(*args, **kwargs or {})


def operations_of_a_step(policy):
    with torch.no_grad(), decoding_weights(policy):
        decoder = PackedDecoder(policy, 3, 30)
        decoder.prefill(PROMPTS)
        with torch.inference_mode(), Operations() as counted:
            logits, _ = decoder.decode_step(torch.arange(3))
            draw(next_token_probs(logits, 0.7, 9, 0.9), [0, 1, 2])
    return counted


@pytest.mark.parametrize("direct", [True, False], ids=["cpu", "gpu"])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_cache_holds_its_keys_as_sequences_grow_leave_and_join(saved, family, direct):
    policy, rng = policy_from(saved(family)), np.random.RandomState(0)
    decoder, sequences, widths = PackedDecoder(policy, 2, 45), [], []
    decoder.direct = direct

    def check(got, read):
        torch.testing.assert_close(got[0], predict(policy, read)[0], atol=1e-4, rtol=1e-4)
        widths.append(next(iter(decoder.cache.values()))[0].shape[2])

    with torch.no_grad():
        for length, steps in [(3, 1), (30, 4), (2, 12), (40, 4)]:
            if len(sequences) == 2:  # the longer one leaves
                shorter = int(np.argmin([len(s) for s in sequences]))
                decoder.keep([shorter])
                sequences = [sequences[shorter]]
            sequences.append(rng.randint(policy.vocab_size, size=length).tolist())
            check(decoder.prefill(sequences[-1:]), sequences[-1:])
            for tokens in rng.randint(policy.vocab_size, size=(steps, len(sequences))).tolist():
                sequences = [[*s, token] for s, token in zip(sequences, tokens, strict=True)]
                check(decoder.decode_step(torch.tensor(tokens)), sequences)
    changes = [width for width, _ in itertools.groupby(widths)]
    assert changes == ([16, 32, 45, 16, 32, 45] if direct else [45])


def test_a_cpu_does_not_round_attention_scores_to_bf16(saved):
    """Pythia's and Qwen's scores share a large offset, which here comes from a bias."""
    policy = policy_from(saved("gpt2"), "bfloat16")
    with torch.no_grad():
        for block in policy.net.transformer.h:
            block.attn.c_attn.bias[: 2 * policy.hidden_size] = 16  # of the queries and keys

    def step(direct):
        decoder = PackedDecoder(policy, 3, 20)
        decoder.direct = direct  # or else torch's own kernel
        decoder.prefill(PROMPTS)
        return decoder.decode_step(torch.tensor([7, 7, 7]))[0]

    with torch.no_grad(), decoding_weights(policy):
        assert probes.relative_error(step(direct=True), step(direct=False)) < 0.02


def test_rounding_on_special_tokens_does_not_fail_the_probes(saved):
    """On a run of its special tokens, SmolLM2's logits in bf16 differ by 20% between kernels."""
    policy = policy_from(saved("llama"))

    def unsteady(layer, inputs, output):
        return output + torch.randn_like(output) * (inputs[0] < 3)[..., None]

    with torch.no_grad(), policy.net.get_input_embeddings().register_forward_hook(unsteady):
        assert decoders.why_not_decoded(policy, PackedDecoder) is None
        policy.net.set_attn_implementation("sdpa")
        assert probes.pack_if_exact(policy) is None


def test_a_step_never_waits_and_merged_lora_adds_nothing_to_it(saved):
    two, three = (
        operations_of_a_step(policy_from(saved("llama", num_hidden_layers=n))) for n in (2, 3)
    )
    assert two.waits == [] and three.kernels - two.kernels <= 50
    assert operations_of_a_step(policy_from(saved("llama"), use_peft=True)).kernels == two.kernels


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_step_compiles_as_one_graph_that_serves_every_position(saved, family):
    policy, graphs = policy_from(saved(family)), []
    torch.compiler.reset()
    with torch.no_grad(), decoding_weights(policy):
        decoder, tokens = PackedDecoder(policy, 3, 30), torch.arange(3)
        decoder.direct = False  # as on a GPU
        decoder.prefill(PROMPTS)
        step = torch.compile(
            decoder.forward, fullgraph=True, backend=lambda g, _: graphs.append(g) or g
        )
        for _ in range(3):
            torch.testing.assert_close(step(tokens, 30), decoder.forward(tokens, 30))
            decoder.decode_step(tokens)
    assert len(graphs) == 1


def test_no_prompts_or_no_room_gives_nothing(saved):
    policy = policy_from(saved())
    assert sample(policy, [], Sampling(3, [])) == []
    assert sample(policy, PROMPTS, Sampling(0, [])) == [Completion()] * 3


@pytest.mark.parametrize("text", [" good film", "s good", "\nyes"])
def test_a_completion_is_what_was_added_to_the_prompt_under_sentencepiece(saved, text):
    tokenizer = tiny.tokenizer("pieces")
    prompt = tokenizer.encode("the dog")
    ids = tokenizer.encode("the dog" + text)[len(prompt) :]
    inputs = ([prompt], [[0]], Sampling(9, [0]), forced([*ids, 0]))
    assert generate(policy_from(saved()), tokenizer, *inputs)[0].text == text
    assert "".join(token_pieces(tokenizer, prompt, ids)) == text


@pytest.mark.parametrize("stop", ["<|step|>", "<|step|>user", "\n<|step|>"])
def test_a_stop_string_may_hold_a_special_token(saved, stop):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<|step|>"], special_tokens=True)
    said = tokenizer.encode(f" yes<s> sure{stop}")
    policy = policy_from(saved())
    policy.net.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    inputs = ([[5]], [[0]], Sampling(30, [0], stop_sequences=[stop]), forced(said + [5] * 30))
    assert generate(policy, tokenizer, *inputs) == [Completion(said, " yes sure", True)]


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("temperature, ahead", [(0, 1), (1, 1), (1, 4)])
def test_logits_that_are_not_finite_are_an_error(saved, monkeypatch, value, temperature, ahead):
    monkeypatch.setattr("rlhf.fast.scheduler.STEPS_AHEAD", {"cpu": ahead})
    calls = []

    def overflow(logits, _):
        calls.append(1)
        logits[1, 7] = value if len(calls) == 2 else 0
        return logits

    with pytest.raises(UserError, match="not finite.*--torch_dtype"):
        sample(policy_from(saved()), PROMPTS, Sampling(9, [], temperature), overflow)


def test_a_vanishing_temperature_is_greedy(saved):
    policy = policy_from(saved())
    tiniest, greedy = (sample(policy, PROMPTS, Sampling(4, [0], t)) for t in (1e-40, 0))
    assert tiniest == greedy


def test_added_text_needs_no_token_but_those_before_it():
    core = Tokenizer(models.WordLevel({"▁猫": 0, "▁犬": 1, "<unk>": 2}, "<unk>"))
    core.decoder = text_decoders.Metaspace()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>")
    assert added_text(tokenizer, [0], [1, 0]) == " 犬 猫"


def test_added_text_after_a_long_run_of_byte_tokens():
    tokenizer = with_byte_fallback()
    for count in range(1, 9):  # so that a context of any one length would begin within a character
        before, ids = tokenizer.encode("猫" * count + "é"), tokenizer.encode("🙂b")
        assert added_text(tokenizer, before, ids) == "🙂b"
