import csv
import gzip
import io
import json

import pytest

from rlhf.data import formats
from rlhf.data.columns import Columns
from rlhf.data.layouts import reward_of
from rlhf.data.sources import from_files
from rlhf.messages import UserError
from tests.data.helpers import record

ROWS = [
    {"prompt": 'Café, "quoted"; more\tstill', "completion": " two\nlines €", "reward": 0.5},
    {"prompt": "Bond?", "completion": "007", "reward": -1.25},
    {"prompt": "Sodium, loudly?", "completion": "NA", "reward": 2},
]
WANT = [(row["prompt"], row["completion"], row["reward"]) for row in ROWS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
ARRAY = json.dumps(ROWS, indent=2, ensure_ascii=False)


def table(delimiter=",", header=("prompt", "completion", "reward"), point="."):
    text = io.StringIO()
    body = [(p, c, str(r).replace(".", point)) for p, c, r in WANT]
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *body])
    return text.getvalue()


def read(path, encoding=None):
    return [row for _, row in from_files(str(path), Columns({}).is_known, encoding=encoding).read()]


def meaning(path, encoding=None):
    records = map(record, read(path, encoding))
    return [(r.turns[0]["content"], r.turns[1]["content"], reward_of(r, "reward")) for r in records]


FILES = {
    "lines.jsonl": LINES,
    "lines.json": LINES,
    "blank.jsonl": "\n" + LINES.replace("}\n", "}\n\n  \n"),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=i or None) for i, row in enumerate(ROWS)),
    "commas.jsonl": LINES.replace("}\n", "},\n"),
    "array.json": ARRAY,
    "array.jsonl": ARRAY,
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "mixed.jsonl": "\n".join(
        json.dumps(r | {"id": i}) for r, i in zip(ROWS, (1, "b", None), strict=True)
    ),
    "comma.csv": table(),
    "semicolon.csv": table(";", point=","),
    "hinted.csv": "sep=;\n" + table(";"),
    "tabs.csv": table("\t"),
    "tabs.txt": table("\t"),
    "own-list.json": json.dumps([row | {"examples": [{"text": "x"}]} for row in ROWS]),
    "tabs.TSV": table("\t"),
    "title.csv": "Prompt, and more, for training\n,,\n\n" + table() + ",,\n\n",
    "case.csv": table(header=(" Prompt", "COMPLETION ", "Reward")),
}
SAVES = {
    "utf-8": lambda text: text.encode(),
    "bom-crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("name", FILES)
def test_a_file_means_the_same_however_it_was_saved(tmp_path, name, save):
    path = tmp_path / (name + ".gz" * (save == "gzip"))
    path.write_bytes(SAVES[save](FILES[name]))
    assert meaning(path) == WANT


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("name", FILES)
def test_another_encoding_is_read_if_it_is_named_and_never_misread(tmp_path, name, encoding):
    (path := tmp_path / name).write_bytes(FILES[name].encode(encoding))
    assert meaning(path, encoding) == WANT
    if path.read_bytes() != FILES[name].encode():
        with pytest.raises(UserError, match=f"cannot decode .*{name}.*--encoding"):
            meaning(path)


def test_only_json_lines_may_be_of_any_size(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "MAX_JSON_CHARACTERS", len(LINES) // 2)
    (tmp_path / "a.json").write_text(LINES, encoding="utf-8")
    assert meaning(tmp_path / "a.json") == WANT
    for text in (ARRAY, json.dumps(ROWS)):
        (tmp_path / "a.json").write_text(text, encoding="utf-8")
        with pytest.raises(UserError, match="a.json is over .*Save it as JSON Lines"):
            meaning(tmp_path / "a.json")


def test_parquet(tmp_path):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    assert meaning(tmp_path / "a.parquet") == WANT


def test_text_and_a_single_column(tmp_path):
    (tmp_path / "a.txt").write_text("one\u2028still one\n\ntwo\n", encoding="utf-8")
    assert read(tmp_path / "a.txt") == [{"text": "one\u2028still one"}, {"text": "two"}]
    (tmp_path / "a.csv").write_text('prompt\nwell, then\n"a\nb"\n', encoding="utf-8")
    assert read(tmp_path / "a.csv") == [{"prompt": "well, then"}, {"prompt": "a\nb"}]


def test_a_number_as_an_answer_keeps_its_spelling(tmp_path):
    text = '{"prompt": 12, "completion": 1.50, "reward": 1}\n'
    text += '{"prompt": "a", "answer": 0, "reward": "1"}'
    (tmp_path / "a.jsonl").write_text(text, encoding="utf-8")
    assert meaning(tmp_path / "a.jsonl") == [("12", "1.50", 1), ("a", "0", 1)]


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "c"\n{"text": "d"}\n', "line 3: .*not valid JSON"),
        ("a.json", b'[{"text": "a"},\n', "not valid JSON .*line 2"),
        ("a.csv", b"prompt,answer\na,b\nc,d,e\n", "line 3: 3 cells"),
        ("a.csv", b'prompt,answer\na,"b\nc,d\n', "line 2: a quoted cell"),
        ("a.csv", b"prompt,prompt\na,b\n", "two columns"),
        ("a.txt", "plain\n".encode("utf-16-le"), "NUL.*--encoding"),
        (
            "a.txt",
            "It’s fine.\nplain\n".encode() * 3 + b"caf\xe9\n",
            "near .*caf.*Save it as UTF-8",
        ),
        ("a.json.gz", gzip.compress(LINES.encode())[:-9], "whole"),
        ("a.parquet", b"not parquet", "cannot read"),
        ("a.xlsx", b"PK", "no known type"),
        ("a.json", b'{"a":' * 70 + b"1" + b"}" * 70, "nested over 64"),
        ("a.json", b'{"a":' * 100_000, "nested over 64"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_named_with_its_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message) as caught:
        read(tmp_path / name)
    assert name in str(caught.value)


@pytest.mark.parametrize(
    "name, form", [("a.jsonl", '{"text": "%s"}'), ("a.csv", "text\n%s"), ("a.txt", "%s")]
)
def test_an_enormous_row_is_refused(tmp_path, name, form):
    (tmp_path / name).write_text(form % ("x" * (formats.MAX_ROW_CHARACTERS + 1)), encoding="utf-8")
    with pytest.raises(UserError, match="a row is over 16,777,216 characters"):
        read(tmp_path / name)


@pytest.mark.parametrize("padding", [0, 40_000], ids=["alone", "after-much-ascii"])
@pytest.mark.parametrize(
    "encoding, text",
    [
        ("cp1252", "Où est la bibliothèque ? Très près d'ici, à côté."),
        ("cp1252", "Não sei onde fica São Paulo, a informação está errada."),
        ("cp1252", "Perché è così? Più tardi, in città."),
        ("cp1250", "Zażółć gęślą jaźń. Wczoraj kupiłem świeży chleb, masło oraz żółty ser."),
        ("cp1254", "Türkiye'nin başkenti Ankara'dır. Yarın sabah erken kalkacağım."),
        ("cp1251", "Где ты живёшь? Я живу в Москве и читаю книгу."),
        ("gb18030", "你好，今天天气怎么样？今天天气很好，我们去公园吧。"),
        ("cp932", "こんにちは、今日の天気はどうですか。"),
    ],
)
def test_a_windows_code_page_is_never_guessed(tmp_path, encoding, text, padding):
    (tmp_path / "a.txt").write_text("A line of plain ASCII text.\n" * padding + text, encoding)
    assert read(tmp_path / "a.txt", encoding)[-1] == {"text": text}
    with pytest.raises(UserError, match="cannot decode .*--encoding"):
        read(tmp_path / "a.txt")


@pytest.mark.parametrize("encoding", [None, "UTF8"])
def test_utf_8_may_have_a_bom_and_characters_that_span_reads(tmp_path, encoding):
    text = "x" * (2**20 - 4) + "é Ã©"
    (tmp_path / "a.txt").write_text(text, "utf-8-sig")
    assert read(tmp_path / "a.txt", encoding) == [{"text": text}]


@pytest.mark.parametrize("encoding", ["no-such", "ascii", "base64"])
def test_an_encoding_that_does_not_serve_is_refused(tmp_path, encoding):
    (tmp_path / "a.txt").write_text("café", "cp1252")
    with pytest.raises(UserError, match="cannot decode .*a.txt.*--encoding"):
        list(from_files(str(tmp_path), Columns({}).is_known, encoding=encoding).read())
