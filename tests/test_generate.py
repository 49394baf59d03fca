import functools

import numpy as np
import pytest
import torch
import transformers as hf

from rlhf.generate import Sampling, draw, generate, next_token_probs, trim_at_stop
from rlhf.heads import ILQLHeads
from tests import golden, tiny
from tests.test_model import policy_from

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


def test_draws_follow_the_softmax():
    logits, reference = (
        torch.tensor([[1.0, 0.0, -1.0, 0.5, -9e9]]),
        torch.tensor([0.1, 0.2, 0.3, 0.4]),
    )
    probs, n = next_token_probs(logits, 1.0, 0, 1.0)[0], 20_000
    tokens = draw(probs.expand(n, -1), [np.random.RandomState(0)] * n)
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
