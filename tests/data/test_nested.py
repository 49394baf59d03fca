"""Text that a file keeps further down, and answers that are templated already."""

import json
import re

import pytest

from rlhf.data.columns import Columns
from rlhf.data.layouts import Skip, recognise
from tests.data.helpers import chat, encoder, record, shown

PAIR = {"chosen": chat("2+2?", "4"), "rejected": chat("2+2?", "5")}
CASES = [
    ({side: {"messages": turns} for side, turns in PAIR.items()}, PAIR, "chosen and rejected"),
    ({"id": 1, "turns": ["Name a bird.", "And another."]}, {"prompt": "Name a bird."}, "turns"),
    (
        {"meta": {"source": "x"}, "Params": {"model": "m", "input": chat("Hi")}},
        {"prompt": chat("Hi")},
        "Params",
    ),
    ({"prompt": {"text": "Hi"}, "answer": "a"}, {"prompt": "Hi", "answer": "a"}, "prompt"),
]


@pytest.mark.parametrize("row, flat, at_fault", CASES)
def test_the_refusal_names_the_column_and_a_path_that_reads_it(row, flat, at_fault):
    with pytest.raises(Skip, match=f". {at_fault}: the text is nested") as refusal:
        record(row)
    renames = re.search(r"try --rename_columns (\S+)", str(refusal.value))[1].split(",")
    as_in_a_table = {
        name: json.dumps(x) if isinstance(x, dict | list) else x for name, x in row.items()
    }
    for written in (row, as_in_a_table):
        got, want = recognise(Columns.of(renames).rename(written)), record(flat)
        assert (got.turns, got.pair) == (want.turns, want.pair)


def test_a_column_may_have_a_dot_in_its_name_and_a_wrong_path_is_named():
    assert Columns.of(["a.b=prompt"]).rename({"a.b": "x", "a": {"b": "y"}})["prompt"] == "x"
    with pytest.raises(Skip, match="nothing at turns.2"):
        Columns.of(["turns.2=prompt"]).rename({"turns": ["x"]})


@pytest.mark.parametrize("after", ["", "\n", " \n\n"])
def test_an_answer_that_has_its_end_token_gets_no_second(after):
    row = {"prompt": "2+2?", "chosen": f" 4</s>{after}", "rejected": f" 5</s>{after}"}
    assert shown(encoder(), row, "pairs") == ["2+2?⟦ 4</s>⟧", "2+2?⟦ 5</s>⟧"]


def test_a_path_leaves_its_column_for_a_reward_and_a_flat_file_alone():
    columns, meta = Columns.of(["meta.question=prompt"]), {"question": "2+2?", "answer": 4}
    assert recognise(columns.rename({"meta": meta})).columns == {"meta": meta}
    assert columns.rename({"prompt": "flat"}) == {"prompt": "flat"}
