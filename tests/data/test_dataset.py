import hashlib
import json
import re
import sys

import pytest

from rlhf.data import load_data, sources, store
from rlhf.data.prompts import prompt_encoder, prompt_from_turns
from rlhf.data.settings import prompt_room
from rlhf.flags import GenerativeFlags, parse
from rlhf.messages import UserError
from tests import tiny
from tests.data.helpers import chat, template
from tests.running import ROOT

ROWS = [{"prompt": f"q{i}", "completion": f" a{i}"} for i in range(7)]


@pytest.fixture
def load(saved):
    def run(*words, kind="answers", model=None):
        words = ["--model_name", model or saved(), "--validation_split_percentage", 0, *words]
        return load_data(parse(GenerativeFlags, list(map(str, words))), kind)

    return run


@pytest.fixture
def datasets():
    return pytest.importorskip("datasets")


def texts(data, examples):
    return [data.tokenizer.decode(e.sequences[0].ids, skip_special_tokens=True) for e in examples]


def test_every_source_gives_the_same_tokens(load, tmp_path, datasets):
    whole = tiny.write(tmp_path / "hub/train.jsonl", ROWS)
    tiny.write(tmp_path / "parts/a.jsonl", ROWS[:3])
    tiny.write(tmp_path / "parts/deep/b.json", ROWS[3:])
    tiny.write(tmp_path / "parts/.hidden/c.json", ROWS)
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "disk")
    (tmp_path / "parquet").mkdir()
    datasets.Dataset.from_list(ROWS).to_parquet(tmp_path / "parquet/train.parquet")
    sources = [
        ("--dataset_name", tmp_path / "parquet"),
        ("--train_file", tmp_path / "parts"),
        (
            "--train_file",
            tmp_path / "parts/**/*.json*",
            "--preprocessing_num_workers",
            2,
            "--max_length",
            99,
        ),
        ("--train_file", tmp_path / "disk"),
        ("--dataset_name", tmp_path / "disk"),
        ("--dataset_name", tmp_path / "hub"),
        ("--dataset_name", whole),
    ]
    assert {load(*source).fingerprint for source in sources} == {
        load("--train_file", whole).fingerprint
    }


def test_a_data_set_brings_its_config_and_its_own_test_split(load, tmp_path, datasets):
    tiny.write(tmp_path / "x/a.jsonl", ROWS[:5])
    tiny.write(tmp_path / "x/b.jsonl", ROWS[5:])
    splits = "[{split: train, path: x/a.jsonl}, {split: test, path: x/b.jsonl}]"
    card = f"---\nconfigs:\n- config_name: small\n  data_files: {splits}\n---\n"
    (tmp_path / "README.md").write_text(card, encoding="utf-8")
    data = load(
        "--dataset", tmp_path, "--dataset_config_name", "small", "--validation_split_percentage", 5
    )
    assert len(data.train) == 5 and texts(data, data.held_out()) == ["q5 a5", "q6 a6"]
    with pytest.raises(UserError, match="--dataset_config_name"):
        load("--dataset", tmp_path, "--dataset_config_name", "large")


def test_an_epoch_holds_each_row_once_and_its_last_step_is_short(load, tmp_path):
    data = load(
        "--train_file",
        tiny.write(tmp_path / "a.jsonl", ROWS),
        "--batch_size",
        4,
        "--num_train_epochs",
        2,
    )
    batches = [texts(data, data.examples(step)) for step in (1, 2, 3, 4)]
    assert data.total_steps == 4 and [len(batch) for batch in batches] == [4, 3, 4, 3]
    first, second = batches[0] + batches[1], batches[2] + batches[3]
    assert first != second and sorted(first) == sorted(second) == [f"q{i} a{i}" for i in range(7)]
    assert load("--train_file", tmp_path / "a.jsonl", "--batch_size", 8).total_steps == 1


def test_the_split_is_seeded_and_keeps_a_conversation_together(load, tmp_path):
    rows = [{"messages": chat(f"first {i}", "a", "second", "b"), "id": i} for i in range(20)]
    words = [
        "--train_file",
        tiny.write(tmp_path / "a.jsonl", rows),
        "--validation_split_percentage",
        25,
    ]
    words += ["--num_eval_prompts", 99, "--batch_size", 30]
    data, again, other = (load(*words, "--seed", seed, kind="prompts") for seed in (0, 0, 1))
    held, trained = ({p.columns["id"] for p in ps} for ps in (data.eval_prompts, data.prompts(1)))
    assert (len(data.eval), len(held), len(trained)) == (10, 5, 15) and not held & trained
    assert data.eval.tolist() == again.eval.tolist() != other.eval.tolist()


def test_the_cache_is_reused_until_something_changes(load, tmp_path, monkeypatch):
    path, written, write = tiny.write(tmp_path / "a.jsonl", ROWS), [], store.write
    monkeypatch.setattr(store, "write", lambda *args: written.append(write(*args)))
    other = tiny.save(tmp_path / "model", tok=tiny.tokenizer("pieces"))
    changes = [
        (),
        (),
        ("--max_length", 9),
        ("--template_name", "hh"),
        ("--tokenizer_name_or_path", other),
    ]
    counts = [load("--train_file", path, *change) and len(written) for change in changes]
    tiny.write(path, ROWS[::-1])
    assert counts == [1, 1, 2, 3, 4] and load("--train_file", path) and len(written) == 5


def test_preview_and_report(load, tmp_path, capsys):
    rows = [
        {"prompt": "a⟦", "completion": " b"},
        {"prompt": "c"},
        {"text": "d " * 50},
        {"prompt": "e"},
    ]
    path = tiny.write(tmp_path / "a.jsonl", rows)
    tiny.save(tmp_path / "model")
    (tmp_path / "model/model.safetensors").unlink()  # a preview loads no weights
    with pytest.raises(SystemExit) as stop:
        load("--train_file", path, "--preview", 1, "--max_length", 20, model=tmp_path / "model")
    lines = capsys.readouterr().out.splitlines()
    assert stop.value.code == 0 and lines[1:4] == [
        "a\\u27e6⟦ b</s>⟧",
        "rows: read 4, used 2, cut 1, skipped 2",
        f"  2 skipped, first row 2 ({path}, line 2): the answer is missing or empty",
    ]


def test_default_lengths_shrink_and_given_ones_are_refused(load, saved, tmp_path):
    words, model = ["--train_file", tiny.write(tmp_path / "a.jsonl", ROWS)], saved(n_positions=32)
    args = load(*words, model=model).args
    assert (args.max_length, prompt_room(args, 32), args.max_new_tokens) == (32, 16, 16)
    assert prompt_room(load(*words, "--max_new_tokens", 24, model=model).args, 32) == 8
    for flags in (["--max_length", 33], ["--max_new_tokens", 20, "--max_prompt_length", 20]):
        with pytest.raises(UserError, match=f"{flags[0]} .* 32"):
            load(*words, *flags, model=model)


def test_equal_rewards_are_refused(load, tmp_path):
    path = tiny.write(tmp_path / "a.jsonl", [row | {"label": 0.1} for row in ROWS])
    with pytest.raises(UserError, match="same reward"):
        load("--train_file", path, "--rename_columns", "label=reward", kind="rewarded")


def test_ilql_names_a_label_that_is_not_the_reward(load, tmp_path, capsys):
    rows = [row | {"reward": i, "label": i % 2 == 0} for i, row in enumerate(ROWS)]
    load("--train_file", tiny.write(tmp_path / "a.jsonl", rows), kind="rewarded")
    assert "the column label" in "".join(capsys.readouterr())


def test_a_data_set_folder_keeps_text_as_text(load, tmp_path, datasets):
    (tmp_path / "train.csv").write_text("prompt,completion\nNA,007\n", encoding="utf-8")
    data = load("--dataset_name", tmp_path)
    assert texts(data, data.examples(1)) == ["NA007"]


def test_a_saved_data_set_gives_its_test_split_for_validation(load, tmp_path, datasets):
    splits = {"train": ROWS[:6], "test": ROWS[6:]}
    datasets.DatasetDict(
        {k: datasets.Dataset.from_list(v) for k, v in splits.items()}
    ).save_to_disk(tmp_path)
    data = load("--train_file", tmp_path, "--validation_file", tmp_path)
    assert texts(data, data.held_out()) == ["q6 a6"]


def test_a_hub_table_keeps_text_as_text(load, tmp_path, monkeypatch, datasets):
    """A local folder stands in for the hub, under a name that is no folder."""
    (tmp_path / "train.csv").write_text("prompt,completion\nNA,007\nnull,1.50\n", encoding="utf-8")
    for name in ("load_dataset", "load_dataset_builder"):
        real = getattr(datasets, name)
        monkeypatch.setattr(datasets, name, lambda _, *a, f=real, **k: f(str(tmp_path), *a, **k))
    data = load("--dataset_name", "someone/table")
    assert sorted(texts(data, data.examples(1))) == ["NA007", "null1.50"]


@pytest.mark.parametrize("config", ["default", "main"])
def test_a_cached_hub_table_loads_when_the_hub_is_away(
    load, tmp_path, monkeypatch, datasets, config
):
    (folder := tmp_path / "table").mkdir()
    (folder / "train.csv").write_text("prompt,completion\nNA,007\nnull,1.50\n", encoding="utf-8")
    # As a download leaves it: under the hub's name, and a hash of the options that read it.
    options = {}
    with monkeypatch.context() as patch:
        builder = datasets.load_dataset_builder(str(folder))
        patch.setattr(datasets, "load_dataset_builder", lambda *_, **__: builder)
        patch.setattr(
            datasets, "load_dataset", lambda *_, cache_dir, **given: options.update(given)
        )
        sources.load_splits("someone/table", None, None)
    datasets.load_dataset(str(folder), cache_dir=str(tmp_path / "made"), **options)
    config_id = datasets.BuilderConfig(config).create_config_id(config_kwargs=options)
    (cache := tmp_path / "cache/someone___table").mkdir(parents=True)
    next(tmp_path.glob("made/table/*")).rename(cache / config_id)

    asked = []

    def away(*args, **_):
        asked.append(args)
        raise ConnectionError("no route")

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.dataset_info", away)
    monkeypatch.setattr("huggingface_hub.HfApi.hf_hub_download", away)
    data = load("--dataset_name", "someone/table", "--cache_dir", cache.parent)
    assert sorted(texts(data, data.examples(1))) == ["NA007", "null1.50"]
    assert len(asked) == 1 and not datasets.config.HF_HUB_OFFLINE


def test_text_files_need_no_optional_package(load, tmp_path, monkeypatch):
    path = tiny.write(tmp_path / "a.jsonl", ROWS)
    (tmp_path / "a.parquet").touch()
    load("--train_file", path)  # transformers looks for its own optional packages only once
    for package in ("datasets", "pyarrow"):
        monkeypatch.setitem(sys.modules, package, None)
    assert len(load("--train_file", path, "--max_length", 99).train) == 7
    with pytest.raises(UserError, match="someone/rows.*pip install datasets"):
        load("--dataset_name", "someone/rows")
    with pytest.raises(UserError, match="a.parquet.*pip install pyarrow"):
        load("--train_file", tmp_path / "a.parquet")


def test_unused_columns_are_counted_once_over_all_chunks(load, tmp_path, capsys):
    rows = [ROWS[0] | {"note": "x" * (i % 3), "reward": i} for i in range(600)]
    path = tiny.write(tmp_path / "a.jsonl", rows)
    for kind, want in [
        ("answers", ["400 .* row 2 .* note", "600 .* reward"]),
        ("rewarded", ["note"]),
    ]:
        data = load("--train_file", path, kind=kind)
        lines = sorted(line for line in capsys.readouterr().out.splitlines() if "unused" in line)
        assert all(re.search(*pair) for pair in zip(want, lines, strict=True))
    assert data.train_rewards().tolist() == list(range(600))


def test_a_tool_use_template_serves_rows_with_tools_and_is_kept(load, tmp_path):
    tok = tiny.tokenizer()
    tok.chat_template = own = {"default": template("plain"), "tool_use": template("lists_tools")}
    rows = [{"messages": chat("a", "b"), "tools": tools} for tools in ([], [{"name": "find"}])]
    model, path = tiny.save(tmp_path / "model", tok=tok), tiny.write(tmp_path / "a.jsonl", rows)
    data = load("--train_file", path, model=model)
    starts = [text.partition("<|im_end|>")[0] for text in texts(data, data.examples(1))]
    assert sorted(starts) == ["<|im_start|>tools: find ", "<|im_start|>user: a"]
    data.tokenizer.save_pretrained(tmp_path / "export")
    assert type(tok).from_pretrained(tmp_path / "export").chat_template == own


def test_template_kwargs_come_from_the_row_the_flag_or_the_saved_model(load, tmp_path):
    tok = tiny.tokenizer()
    tok.chat_template = template("thinks_and_calls")
    rows = [{"prompt": "a"}, {"prompt": "b", "chat_template_kwargs": '{"enable_thinking": true}'}]
    model, path = tiny.save(tmp_path / "model", tok=tok), tiny.write(tmp_path / "a.jsonl", rows)
    words = ["--train_file", path, "--template_name", "model", "--chat_template_kwargs"]
    data = load(*words, '{"enable_thinking": false}', kind="prompts", model=model)
    assert [p.text.endswith("<think></think>") for p in data.eval_prompts] == [True, False]

    (tmp_path / "model/rlhf.json").write_text(json.dumps(data.usage), encoding="utf-8")
    encoder = prompt_encoder(parse(GenerativeFlags, ["--model_name", model, "--train_file", path]))
    assert prompt_from_turns(chat("a"), encoder).ids == data.eval_prompts[0].ids
    for wrong in ("enable_thinking=false", "[1]"):
        with pytest.raises(UserError, match="--chat_template_kwargs .* is not a JSON object"):
            load(*words, wrong, model=model)
    with pytest.raises(UserError, match="no chat template"):
        load("--train_file", path, "--template_name", "model")


FIRST_RELEASE = {
    "answers": "ca9d9634282674f1",
    "pairs": "a2bcb0669dd34f04",
    "rewarded": "080586664aeeaf2f",
    "prompts": "897081e9c539e036",
    "reward_pairs": "15c6671591f6588c",
}


@pytest.mark.parametrize("kind", FIRST_RELEASE)
def test_rows_that_were_right_keep_the_fingerprint_of_the_first_release(load, tmp_path, kind):
    """Checkpoints hold it. These are what the first release gave: never regenerate them."""
    n = 3 if kind == "reward_pairs" else 600  # there the row is a chat, whose cut lost its header
    call = {"from": "function_call", "value": '{"name": "f", "arguments": {"a": 1}}'}
    rows = [
        {"prompt": " dog" * n, "chosen": " yes" * n, "rejected": " no", "Level": 1.5},
        {"chosen": chat("a", "b", "c", "d"), "rejected": chat("a", "b", "c", "e"), "prompt": "a"},
        {"instruction": "I", "input": "X", "Output": "O", "system": "S", "reward": "0,5"},
        {"messages": chat(*map(str, range(99)), system="S"), "reward": 2, "id": {"a": None}},
        {
            "conversations": [*chat("a"), call, {"from": "observation", "value": "2"}],
            "tools": "[{}]",
        },
        {"text": "the cat sat", "label": 0},
    ]
    words = ["--train_file", tiny.write(tmp_path / "a.jsonl", rows), "--max_length", 512]
    words += ["--reward_fn", f"{tiny.__file__}:reward", "--max_skipped_percentage", 100]
    words += ["--tokenizer_name_or_path", ROOT / "tests/fixtures/format-1/model"]
    data = load(*words, kind=kind)
    assert hashlib.sha256(data.fingerprint.encode()).hexdigest()[:16] == FIRST_RELEASE[kind]
