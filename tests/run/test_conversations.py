import asyncio
import json
import random
import sys
from functools import partial

import pytest
import torch
import transformers as hf

from benchmarks import common
from rlhf.flags import InferenceFlags
from rlhf.generate import Completion, Sampling, generate
from rlhf.messages import UserError
from rlhf.run import PolicySampler, converse
from tests import running, tiny
from tests.data import helpers
from tests.run.test_distributed import assert_same_run
from tests.scripts.test_examples import record
from tests.test_model import policy_from

APPENDING = ["plain", "alternates", "takes_parts", "lists_tools"]
REWRITING = ["system_on_last", "opens_thought"]


def play(encoder, reply, says, rows=None, respell=False, **flags):
    """A stand-in model says these turns. `respell` makes it write one character at a time."""
    template, said = encoder.chat, iter(says)
    rows = rows or [{"messages": helpers.chat("the cat?", system="be good")}]
    prompts = [encoder.as_prompt(encoder.last_prompt(helpers.record(row))) for row in rows]

    def write(ids, seeds):
        text = next(said)
        frame = template.split(helpers.chat("a"), {"role": "assistant", "content": "A7"})[1]
        whole = text if "</think>" in text else frame.removesuffix(template.end).replace("A7", text)
        tokens = [i for piece in (whole if respell else [whole]) for i in template.encode(piece)]
        ended = not text.endswith("…")
        return [Completion(tokens + encoder.end_ids(True)[:1] * ended, text, ended) for _ in ids]

    args = InferenceFlags(**{"reply_fn": reply, "max_length": 999, "max_new_tokens": 9} | flags)
    return converse(args, template, prompts, [[i] for i in range(len(rows))], write)


def until_done(messages):
    return None if "done" in messages[-1]["content"] else f"reply {len(messages)}"


@pytest.mark.parametrize("respell", [False, True])
@pytest.mark.parametrize("name", APPENDING + REWRITING)
def test_each_turn_is_trained_as_sampled_after_what_would_be_served(name, respell):
    encoder = helpers.like(name)
    encoder.chat.tokenizer.add_tokens(["the"])
    says = ["the cat", "the dog", "done"]
    says = [f"hm</think>{text}" for text in says] if name == "opens_thought" else says
    opening = helpers.chat("the cat?", system="be good" if encoder.chat.has_system else None)
    [sample] = play(encoder, until_done, says, [{"messages": opening}], respell)
    n, tokenizer = len(opening), encoder.chat.tokenizer
    whole = opening + helpers.chat("", says[0], f"reply {n + 1}", says[1], f"reply {n + 3}")[1:]
    assert sample.transcript == [*whole[n:], {"role": "assistant", "content": says[2]}]
    if encoder.chat.takes_parts:
        whole = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in whole]

    trained = []  # each trained token, with all that stands before it
    for s in (example := sample.as_example()).sequences:
        trained += [s.ids[: i + 1] for i, is_answer in enumerate(s.is_answer) if is_answer]
    want = []
    for turn, completion in enumerate(sample.completions):
        served = tokenizer.apply_chat_template(whole[: n + 2 * turn], add_generation_prompt=True)
        want += [served["input_ids"] + completion.ids[: i + 1] for i in range(len(completion.ids))]
    assert trained == want and sample.ended_by == "reply"
    is_one = name in APPENDING and not respell
    assert [s.continues for s in example.sequences] == ([False] if is_one else [False, True, True])


@pytest.mark.parametrize("restates", [False, True])
def test_a_tools_result_goes_through_the_template_with_the_rows_tools(restates):
    encoder, tool = (
        helpers.like("thinks_and_calls"),
        {"type": "function", "function": {"name": "f"}},
    )
    call = {"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
    restated = {"role": "assistant", "content": "", "tool_calls": [call]}
    result = {"role": "tool", "content": "7"}

    def reply(messages):
        return None if len(messages) > 2 else [restated, result] if restates else result

    row = {"messages": helpers.chat("q"), "tools": [tool]}
    [sample] = play(encoder, reply, ['f({"a": 1})', "7"], [row])
    served = encoder.chat.tokenizer.apply_chat_template(
        [*helpers.chat("q"), restated, result], [tool], add_generation_prompt=True
    )
    assert sample.prompts[1].ids == served["input_ids"]


def test_what_cuts_a_conversation_short_is_named():
    def ended_by(says, **flags):
        [sample] = play(helpers.like("plain"), until_done, says, **flags)
        return sample.ended_by, len(sample.completions)

    assert ended_by(["a", "done"], max_turns=2) == ("reply", 2)
    assert ended_by(["a", "b"], max_turns=2) == ("turns", 2)
    assert ended_by(["a", "b…"]) == ("room", 2)
    assert ended_by(["a", "b" * 200], max_length=200) == ("room", 2)


def test_a_turn_that_the_template_refuses_ends_only_its_conversation():
    refusal = "{{ raise_exception('no') if 'bad' in messages|map(attribute='content') }}"
    encoder = helpers.with_template(
        refusal + "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    )
    assert play(encoder, until_done, ["bad"])[0].ended_by == "template"
    with pytest.raises(UserError, match="cannot go on after the reply"):
        play(encoder, lambda messages: "bad", ["good"])


def test_an_async_function_answers_all_together_and_gets_its_columns():
    barrier = asyncio.Barrier(3)

    async def reply(messages, secret):
        await asyncio.wait_for(barrier.wait(), 10)
        messages[0]["content"] = "changed"
        return f"not {secret}" if len(messages) == 2 else None

    rows = [{"messages": helpers.chat("guess"), "secret": i, "other": 0} for i in range(3)]
    samples = play(helpers.like("plain"), reply, ["5", "6"], rows)
    assert [s.text for s in samples] == [f"5\n[user] not {i}\n[assistant] 6" for i in range(3)]
    assert all(s.prompts[1].turns[0]["content"] == "guess" for s in samples)


@pytest.mark.parametrize(
    "reply, cause",
    [
        (lambda messages: 7, "returned 7"),
        (lambda messages: {"role": "robot", "content": "a"}, "unknown role"),
        (lambda messages: {"role": "assistant", "content": "a"}, "the assistant's"),
        (lambda messages, secret: None, "secret"),
        (lambda messages: sys.exit(0), "sys.exit"),
    ],
)
def test_a_bad_reply_is_explained(reply, cause):
    with pytest.raises(UserError, match=cause):
        play(helpers.like("plain"), reply, ["a"])


def game(messages, limit):
    """It goes on for a number of turns that depends on what was said."""
    return None if random.Random(str(messages)).random() < 0.3 else f"at most {limit}"


def turns(messages, completions):
    return [
        len(history) + 0.1 * len(text) for history, text in zip(messages, completions, strict=True)
    ]


@pytest.fixture
def playing(tmp_path):
    rows = [{"prompt": f"the {word}", "limit": i} for i, word in enumerate(tiny.WORDS[:10])]
    flags = {"reply_fn": f"{__file__}:game", "reward_fn": f"{__file__}:turns", "max_turns": 3}
    flags |= {"stop_sequences": list("aeiot"), "template_name": "zephyr", "max_new_tokens": 8}
    return tiny.write(tmp_path / "rows.jsonl", rows), flags


@pytest.mark.parametrize("script", ["grpo", "ppo"])
def test_a_script_trains_on_conversations_alike_on_any_ranks(
    train, saved, playing, monkeypatch, script
):
    data, flags = playing
    flags |= {"data": data, "model": saved("llama")}
    sampled = record(monkeypatch, PolicySampler, "__call__")
    folder = train(script, **flags)
    assert_same_run(train(script, ranks=2, micro_batch_tokens=60, **flags), folder)

    row, samples = running.steps(folder)[0], sampled[1][1]
    for end in ("room", "turns"):
        share = sum(sample.ended_by == end for sample in samples) / len(samples)
        assert row[f"conversation/out_of_{end}"] == share
    assert row["conversation/turns"] > 1 and row["objective/sampler_gap"] < 1e-4
    assert row["response_length"] * len(samples) == sum(
        len(c.ids) for s in samples for c in s.completions
    )
    assert "eval/conversation/turns" in running.read_log(folder)[0]
    net, total = hf.AutoModelForCausalLM.from_pretrained(saved("llama")), 0
    for prompt, turn in (x for s in samples for x in zip(s.prompts, s.completions, strict=True)):
        logits = net(torch.tensor([prompt.ids + turn.ids])).logits[0, len(prompt.ids) - 1 : -1]
        total -= logits.log_softmax(-1)[range(len(turn.ids)), turn.ids].sum().item()
    assert row["objective/entropy"] == pytest.approx(total / len(samples), rel=1e-4)

    logged = [row for row in running.rollouts(folder) if "[user] at most" in row["completion"]]
    assert logged and all(None in row["per_token"]["advantage"] for row in logged)
    assert all(len(row["tokens"]) == len(row["per_token"]["advantage"]) for row in logged)


def test_sample_plays_conversations(saved, playing, tmp_path, capsys):
    data, flags = playing
    flags |= {"model_name_or_path": saved("llama"), "prompts_file": data}
    running.call("sample", common.words(**flags, output_file=(out := tmp_path / "out.jsonl")))
    rows = [json.loads(line) for line in out.read_text(encoding="utf-8").splitlines()]
    assert {row["ended_by"] for row in rows} > {"reply"}
    for limit, row in enumerate(rows):
        assert all(m["content"] == f"at most {limit}" for m in row["transcript"][1::2])
        assert row["reward"] == len(row["transcript"]) + 0.1 * len(row["completion"])
    said = capsys.readouterr().err
    assert "conversation/out_of_turns" in said and "unused" not in said


def test_grpo_logs_its_entropy_with_no_reference(train):
    with_one, without = (running.steps(train("grpo", beta=beta))[0] for beta in (0.04, 0))
    assert without["objective/entropy"] == pytest.approx(with_one["objective/entropy"], rel=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "llama", "mistral"])
@pytest.mark.parametrize("batch_size", [2, 8])
def test_a_turn_reads_only_what_is_new_and_samples_the_same(saved, monkeypatch, family, batch_size):
    policy, read = policy_from(saved(family)), []
    encoder = helpers.encoder("vicuna")
    rows = [{"messages": helpers.chat(text)} for text in ("the cat?", "the cat?", "a dog ran")]
    prompts = [encoder.as_prompt(encoder.last_prompt(helpers.record(row))) for row in rows]
    sampling, tokenizer = Sampling(40, list(range(60))), encoder.chat.tokenizer
    args = InferenceFlags(reply_fn=lambda messages: "more", max_length=999, max_new_tokens=40)
    write = partial(generate, policy, tokenizer, sampling=sampling, batch_size=batch_size)
    write([[5]], [[0]])  # the probes
    policy.net.get_input_embeddings().register_forward_pre_hook(
        lambda _, x: read.append(x[0].numel())
    )

    def talk():
        read.clear()
        samples = converse(args, encoder.chat, prompts, [[0], [1], [2]], write)
        return [sample.completions for sample in samples], sum(read), samples

    got, cost, samples = talk()
    monkeypatch.setattr("rlhf.fast.prompt_cache.MOST_BYTES", 0)
    want, full_cost, _ = talk()
    assert got == want and max(map(len, got)) == 8
    once = sum(len(s.prompts[-1].ids) + sum(len(c.ids) for c in s.completions) for s in samples)
    assert cost <= once < full_cost / 2
