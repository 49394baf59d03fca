import itertools
import random
import re

import pytest
from tokenizers import AddedToken

from rlhf.data import Prompt
from rlhf.data.layouts import Skip
from rlhf.data.pieces import PieceTokenizer
from rlhf.data.reward_inputs import RewardEncoder
from tests import tiny
from tests.data.helpers import chat, encoder, like, record, shown

PIECES = [*tiny.WORDS, " ", " ", "\n", "\n\n", ".", "{{", "\\"]


def sequences(enc, row, kind="answers"):
    return [s for item in getattr(enc, kind)(record(row)) for s in item.example.sequences]


def spans(sequence):
    start = 0
    for trained, run in itertools.groupby(sequence.is_answer):
        end = start + len(list(run))
        if trained:
            yield start, end
        start = end


@pytest.mark.parametrize("kind, bos", [("bytes", False), ("bytes", True), ("pieces", True)])
@pytest.mark.parametrize("template", ["alpaca", "vicuna", "hh", "zephyr", "chatml"])
def test_prefix_is_the_inference_prompt_and_trained_ids_are_the_answer(template, kind, bos):
    rng, tok = random.Random(f"{template}{kind}{bos}"), tiny.tokenizer(kind, bos)
    enc, seen = encoder(template, tok), set()

    def text():
        return "".join(
            rng.choices(PIECES, k=rng.randint(0, 3))
            + ["ok"]
            + rng.choices(PIECES, k=rng.randint(0, 9))
        )

    def at_inference(turns):
        options = {"chat_template": enc.chat.source, "add_generation_prompt": True}
        return tok.apply_chat_template(turns, **options)["input_ids"]

    for _ in range(40):
        system = chat(system=rng.choice([None, text()]))
        turns = chat(*(text() for _ in range(2 * rng.randint(1, 5))))
        headers = len(at_inference(system + chat("")))
        enc.max_length = headers + rng.choice([8, 16, 40, 150, 2000])
        enc.max_prompt_length = enc.max_length // 2
        got = sequences(enc, {"messages": system + turns})
        trained = [(s, start, end) for s in got for start, end in spans(s)]
        kept = turns[-2 * len(trained) :]
        assert all(len(s.ids) <= enc.max_length and s.ids.count(1) == bos for s in got)
        for n, (s, start, end) in enumerate(trained):
            prompt, prefix = at_inference(system + kept[: 2 * n + 1]), s.ids[:start]
            if prefix != prompt:  # cut on the left, which only a last exchange can be
                question = kept[0]["content"]
                ends = [question[i:] for i in range(1, len(question))]
                assert any(prefix == at_inference(system + chat(end)) for end in ends)
                assert len(trained) == 1 and len(s.ids) >= enc.max_length - 2
                assert start >= enc.max_prompt_length - 2  # tokens can merge at either end
            want = " " * (template in ("vicuna", "hh")) + kept[2 * n + 1]["content"]
            want += enc.chat.end * (template != "hh" or n == len(trained) - 1)
            said = tok.decode(s.ids[:end])[len(tok.decode(prefix)) :]
            assert said == want or (end == enc.max_length and want.startswith(said))
            seen.add((prefix != prompt, len(kept) < len(turns)))
    assert {(False, False), (False, True), (True, True)} <= seen  # whole, dropped and cut all arose


def test_the_end_token_is_trained_although_it_is_the_pad_token():
    enc, rows = encoder(), [{"prompt": "a", "completion": " cat" * n, "reward": 1} for n in (2, 5)]
    pair = {"prompt": "a", "chosen": " cat" * 2, "rejected": " cat" * 5}
    for got in (
        [s for row in rows for s in sequences(enc, row)],
        [s for row in rows for s in sequences(enc, row, "rewarded")],
        sequences(enc, pair, "pairs"),
    ):
        assert [(sum(s.is_answer), s.ids[-1], s.is_answer[-1]) for s in got] == [
            (3, 0, True),
            (6, 0, True),
        ]


@pytest.mark.parametrize(
    "kind, prompt, answer",
    [("bytes", "a\n", "\n"), ("pieces", "a hel", "lo cat"), ("bytes", "a hel", "lo")],
)
def test_no_token_spans_the_join(kind, prompt, answer):
    tok = tiny.tokenizer(kind)
    answer += "" if answer.strip() else "\nok"
    assert tok.encode(prompt + answer)[: len(tok.encode(prompt))] != tok.encode(prompt)
    [s] = sequences(encoder(tok=tok), {"prompt": prompt, "completion": answer})
    assert s.ids[: s.is_answer.index(True)] == tok.encode(prompt)
    assert tok.decode(s.ids) == prompt + answer + "</s>"


def test_a_long_prompt_loses_its_start_and_the_answer_survives():
    row = {"prompt": " dog" * 39 + " sat", "completion": " yes no"}
    assert shown(encoder(max_length=16), row) == [" dog" * 12 + " sat⟦ yes no</s>⟧"]


def test_both_answers_get_the_same_cut_prompt_with_bos_and_headers():
    enc = encoder("zephyr", tiny.tokenizer(bos=True), max_length=52, max_prompt_length=40)
    row = {"prompt": " dog" * 100, "chosen": " yes", "rejected": " no" * 60}
    chosen, rejected = (text.split("⟦") for text in shown(enc, row, "pairs"))
    assert (
        chosen[0] == rejected[0]
        and chosen[0].startswith("<s><|user|>\n dog")
        and chosen[0].endswith("<|assistant|>\n")
    )
    assert (chosen[1], rejected[1]) == (" yes</s>⟧", " no" * 12 + "⟧")
    [prompt] = sequences(enc, row, "prompts")
    assert prompt.ids == sequences(enc, row, "pairs")[0].ids[:40]


def test_a_short_answer_loses_nothing_to_a_long_one():
    row = {"prompt": " dog" * 8, "chosen": " yes" * 3, "rejected": " no" * 60}
    got = sequences(encoder(max_length=32), row, "pairs")
    assert [(len(s.ids), sum(s.is_answer)) for s in got] == [(12, 4), (32, 24)]


def test_no_room_for_an_answer_names_the_flag():
    with pytest.raises(Skip, match="--max_length"):
        shown(encoder("zephyr", max_length=4), {"prompt": "a", "completion": "b"})


def test_a_long_conversation_keeps_its_system_turn_and_newest_exchanges(monkeypatch):
    enc, row = encoder("hh", max_length=60), {"messages": chat(*map(str, range(330)), system="S")}
    [text] = shown(enc, row)
    assert text.startswith("S\n\nHuman: 3") and text.endswith("⟦ 329</s>⟧")
    encode, lengths = enc.chat.encode, []
    monkeypatch.setattr(enc.chat, "encode", lambda text: lengths.append(len(text)) or encode(text))
    prompts = shown(enc, row, "prompts")
    assert len(prompts) == 165 and prompts[-1].endswith("Human: 328\n\nAssistant:")
    assert max(lengths) < 300  # the work follows the limit, not the conversation's length


@pytest.mark.parametrize("form", ["chat", "text", "pair", "completion"])
def test_a_reward_model_gets_one_bos(form):
    reader = RewardEncoder(encoder("zephyr", tiny.tokenizer(bos=True)), form)
    [item] = reader.pairs(record({"prompt": "a", "chosen": "b", "rejected": "c"}))
    assert [s.ids.count(1) for s in item.example.sequences] == [1, 1]


def test_a_chat_reward_model_reads_a_transcript_as_turns():
    reader, text = RewardEncoder(encoder("hh"), "chat"), "\n\nHuman: a\n\nAssistant:"
    item = reader.completion(Prompt([], text, chat(text), typed=text), " b")
    assert tiny.tokenizer().decode(item.example.sequences[0].ids) == text + " b</s>"


@pytest.mark.parametrize("kind", ["answers", "pairs", "prompts", "chat", "text"])
@pytest.mark.parametrize("template", ["auto", "hh"])
def test_a_huge_row_is_not_tokenized_whole(monkeypatch, template, kind):
    def ids(repeats):
        enc = encoder(template, tok, max_length=400)
        read = RewardEncoder(enc, kind).pairs if kind in ("chat", "text") else getattr(enc, kind)
        row = {"prompt": "a" + " dog" * repeats + " sat", "chosen": " yes" * repeats}
        [item] = read(record(row | {"rejected": " no" * repeats}))
        return [(s.ids, s.is_answer) for s in item.example.sequences], item.was_cut, item.notes

    tok, sizes = tiny.tokenizer(), []
    encode = tok.encode
    monkeypatch.setattr(
        tok, "encode", lambda text, **k: sizes.append(len(text)) or encode(text, **k)
    )
    assert ids(1_000_000) == ids(1000) and sum(sizes) < 1_000_000  # of 11 million characters


def test_a_long_text_of_long_tokens_loses_nothing_if_it_fits():
    tok = tiny.tokenizer()
    tok.add_tokens(["-" * 250])
    row = {"prompt": "-" * 12_500, "completion": " ok"}
    assert shown(encoder(tok=tok, max_length=64), row) == ["-" * 12_500 + "⟦ ok</s>⟧"]


def test_a_cut_takes_from_the_longest_text():
    row = {"instruction": " cat sat", "input": " dog" * 99 + " ran"}
    [text] = shown(encoder("hh", max_prompt_length=20), row, "prompts")
    assert re.fullmatch(r"\n\nHuman:  cat sat\n\n( dog)+ ran\n\nAssistant:", text)
    turns = [*chat(" cat sat"), {"role": "tool", "content": " dog" * 99 + " ran"}]
    [text] = shown(encoder("hh", max_prompt_length=20), {"prompt": turns}, "prompts")
    assert re.fullmatch(r"\n\nHuman:  cat sat\n\nHuman: ( dog)+ ran\n\nAssistant:", text)


def test_every_system_turn_outlasts_the_oldest_exchanges():
    row = {"messages": chat(" dog" * 99, "a", system="S") + chat("b", "c", system="T")}
    assert shown(encoder("hh", max_length=40), row) == ["ST\n\nHuman: b\n\nAssistant:⟦ c</s>⟧"]


def test_a_long_system_text_does_not_squeeze_out_the_question():
    row = {"messages": chat(" cat sat", " yes" * 99, system=" dog" * 40)}
    [text] = shown(encoder("hh", max_length=64), row)
    assert text.startswith(" dog" * 40 + "\n\nHuman:  cat sat\n\nAssistant:⟦  yes")


@pytest.mark.parametrize("form", ["chat", "text", "pair"])
def test_a_reward_model_scores_a_sample_as_it_was_trained(form):
    enc = like("thinks_and_calls")
    row = {"prompt": chat("Q", "It is", system="S"), "tools": [{"name": "find"}]}
    pair = record(row | {"chosen": " so", "rejected": " not"})
    reader = RewardEncoder(enc, form)
    trained = reader.pairs(pair)[0].example.sequences[0]
    [scored] = reader.completion(enc.as_prompt(enc.last_prompt(pair)), "It is so").example.sequences
    text = enc.chat.tokenizer.decode(scored.ids, skip_special_tokens=True)
    assert scored.ids == trained.ids and re.search('"find".*system: S.*Q.*It is so', text)


def test_a_sample_is_scored_even_if_its_system_text_does_not_fit():
    reader = RewardEncoder(encoder("hh", max_length=16), "chat")
    [scored] = reader.completion(
        Prompt([], "", chat("a", system=" dog" * 50)), "ok"
    ).example.sequences
    assert len(scored.ids) == 16 and tiny.tokenizer().decode(scored.ids).endswith(" ok</s>")


@pytest.mark.parametrize("options", [{}, {"rstrip": True}, {"lstrip": True}, {"normalized": True}])
@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_a_text_in_pieces_has_the_ids_of_the_whole(kind, options):
    tokenizer, rng = tiny.tokenizer(kind), random.Random(0)
    tokenizer.add_tokens([AddedToken("<end>", special=True, **{"normalized": False} | options)])
    pieces = PieceTokenizer(tokenizer, "<end>")
    assert bool(pieces.end) == (options in ({}, {"rstrip": True}))
    for _ in range(400):
        text = "".join(rng.choices(["<end>", " ", "\n", "the", " cat", "<", "s", "<s>"], k=9))
        tokenizer(text, truncation=rng.random() < 0.5, max_length=2)  # as a reward function may
        assert pieces(text) == tokenizer.encode(text, add_special_tokens=False), text
