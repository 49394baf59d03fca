import json

import pytest

from rlhf.data.layouts import Columns, Skip, recognise, reward_of
from rlhf.messages import UserError
from tests.data.helpers import chat, encoder, record, shown

SHAREGPT = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]
HH = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Well?\n\nAssistant:"
HISTORY = chat("Hi", "Hello", "Well?")
YES, SURE = ({"role": "assistant", "content": text} for text in ("Yes", "Yes, sure"))


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "completion": "A"},
        {"question": "Q", "answer": "A"},
        {"instruction": "Q", "output": "A", "text": "ignored"},
        {"instruction": "Q", "input": None, "output": "A"},
        {"instruction": "Q", "input": "", "output": "A"},
        {"messages": chat("Q", "A"), "prompt": "ignored"},
        {"messages": json.dumps(chat("Q", "A"))},
        {"messages": repr(chat("Q", "A"))},
        {"input": "Q", "output": "A"},
        {"conversations": SHAREGPT, "tools": "[]"},
        {" Messages": [{"Role": " User", "content": [{"type": "text", "text": "Q"}]}, SHAREGPT[1]]},
        {"prompt": chat("Q"), "completion": chat("Q", "A")[1:]},
    ],
)
def test_layouts_agree(row):
    assert record(row).turns == chat("Q", "A")


@pytest.mark.parametrize(
    "row",
    [
        {"chosen": HH + " Yes", "rejected": HH + " Yes, sure"},
        {"chosen": [*HISTORY, YES], "rejected": [*HISTORY, SURE]},
        {"prompt": "Hi", "chosen": [*HISTORY, YES], "rejected": [*HISTORY, SURE], "messages": []},
        {"chosen": repr([*HISTORY, YES]), "rejected": repr([*HISTORY, SURE])},
        {
            "query": "Well?",
            "history": '[["Hi", "Hello"]]',
            "chosen": "Yes",
            "rejected": "Yes, sure",
        },
        {"prompt": HISTORY, "chosen": [YES], "rejected": [SURE]},
        {"conversations": HISTORY, "chosen": YES, "rejected": SURE},
        {"conversations": HISTORY, "chosen": "Yes", "rejected": "Yes, sure"},
        {"prompt": HH, "chosen": "Yes", "rejected": "Yes, sure"},
    ],
)
def test_pair_layouts_agree_and_rebuild_each_text(row):
    assert shown(encoder("hh"), row, "pairs") == [HH + "⟦ Yes</s>⟧", HH + "⟦ Yes, sure</s>⟧"]


@pytest.mark.parametrize("prompt", [{}, {"prompt": "The sky is"}])
def test_a_prompt_inside_both_strings_ends_between_words(prompt):
    row = prompt | {"chosen": "The sky is blue", "rejected": "The sky is black"}
    assert shown(encoder(), row, "pairs") == ["The sky is⟦ blue</s>⟧", "The sky is⟦ black</s>⟧"]


@pytest.mark.parametrize(
    "row, kind, reason",
    [
        ({"chosen": HH + " a", "rejected": HH + " a"}, "pairs", "the same"),
        (
            {"chosen": HH + " a", "rejected": "\n\nHuman: x\n\nAssistant: b"},
            "pairs",
            "differ before",
        ),
        ({"chosen": "a", "rejected": None}, "pairs", "missing"),
        ({"prompt": "Q", "completion": "A"}, "pairs", "no chosen and rejected"),
        ({"prompt": "Q", "completion": "A"}, "rewarded", "--reward_column"),
        ({"prompt": "Q", "completion": "A", "reward": "nan"}, "rewarded", "not finite"),
        ({"prompt": "Q", "completion": "A", "reward": ""}, "rewarded", "not a number"),
        ({"context": "Q", "chosen": "a", "rejected": "b"}, "pairs", "context.*OLD=prompt"),
        ({"prompt": "Q", "answer": ["Paris", "paris"]}, "answers", "missing or empty"),
        ({"prompt": "Q"}, "answers", "missing or empty"),
        ({"prompt": "Q\ud83d", "completion": "A"}, "answers", "surrogate"),
        (
            {"messages": [{"role": "narrator", "content": "x"}]},
            "answers",
            "unknown role 'narrator'",
        ),
        ({"messages": chat(system="S")}, "prompts", "no user turn"),
        ({"messages": 7}, "answers", "not an object"),
        (
            {"frage": "Q", "antwort": "A"},
            "answers",
            "frage, antwort.*instruction.*--rename_columns",
        ),
        ([1, 2], "answers", "not an object"),
    ],
)
def test_an_unusable_row_has_a_reason(row, kind, reason):
    with pytest.raises(Skip, match=reason):
        shown(encoder(), row, kind)


def test_columns_can_be_renamed_and_the_others_reach_the_reward():
    columns = Columns.of(["Frage=prompt", "antwort=completion"])
    row = recognise(columns.rename({"FRAGE": "Q", "antwort": "A", "prompt": "old", "Level": 3}))
    assert row.turns == chat("Q", "A") and row.columns == {"Level": 3, "completion": "A"}


@pytest.mark.parametrize(
    "text, value",
    [
        ("0,571", 0.571),
        ("-1,5", -1.5),
        ("(1.5)", -1.5),
        ("1.5-", -1.5),
        ("０．５", 0.5),
        ("1.234,5", 1234.5),
        ("1,234.5", 1234.5),
        (" 1e-2", 0.01),
        ("TRUE", 1),
    ],
)
def test_rewards_as_people_write_them(text, value):
    assert reward_of(record({"text": "a", "reward": text}), "reward") == value


def test_an_ambiguous_reward_stops_the_run():
    with pytest.raises(UserError, match="decimals or thousands"):
        reward_of(record({"text": "a", "reward": "1,234"}), "reward")


def test_a_blank_system_cell_does_not_change_the_form():
    assert len({record({"prompt": "Q", "answer": "A", "system": s}).form for s in ("", "S")}) == 1
