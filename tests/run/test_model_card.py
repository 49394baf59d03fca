import json
import re
import shutil

import pytest
from huggingface_hub import ModelCard

from benchmarks import families
from rlhf.flags import TrainingFlags
from rlhf.flags.values import declared
from rlhf.pretrained import load_policy
from rlhf.run import saving
from rlhf.run.model_card import code, hub_name, is_public
from tests import running, tiny


@pytest.mark.parametrize(
    "script, flags, library, loaded",
    [
        ("ppo", {}, "transformers", "GPT2LMHeadModel"),
        ("sft", {"use_peft": True, "merge_lora": True}, "transformers", "GPT2LMHeadModel"),
        ("ilql", {"use_peft": True}, "peft", "PeftModelForCausalLM"),
        ("reward", {}, "transformers", "GPT2ForSequenceClassification"),
        ("reward", {"use_peft": True}, "peft", "PeftModelForSequenceClassification"),
    ],
)
def test_the_card_is_true_and_its_code_runs(train, monkeypatch, script, flags, library, loaded):
    pytest.importorskip(library)
    folder = train(script, **flags)
    assert json.loads((folder / "args.json").read_bytes())["script"] == f"train_{script}.py"
    card = ModelCard.load(folder / "README.md")
    assert card.data.library_name == library and script in card.data.tags
    assert card.data.base_model is None and not re.search(r"[\s\"`]/\w", card.text)
    first, *_, last = running.read_log(folder)
    name = "eval/reward" if script == "ppo" else "eval/loss"
    assert f"| `{name}` | {first[name]:.4g} | {last[name]:.4g} |" in card.text
    monkeypatch.chdir(folder)
    exec(re.search("```python(.*?)```", card.text, re.DOTALL)[1], names := {})
    assert type(names["model"]).__name__ == loaded


@pytest.mark.parametrize("use_peft", [False, True])
@pytest.mark.parametrize("family", ["mistral3", "qwen3_5"])
def test_the_code_for_a_model_with_a_tower_and_new_tokens(
    train, tmp_path, monkeypatch, family, use_peft
):
    pytest.importorskip("peft")
    start = families.save_tiny(family, tmp_path / "start")
    tiny.tokenizer().save_pretrained(start)  # it has more tokens
    monkeypatch.chdir(folder := train("sft", model=start, use_peft=use_peft))
    text = (folder / "README.md").read_text("utf-8")
    exec(re.search("```python(.*?)```", text, re.DOTALL)[1], names := {})
    ours = load_policy(families.flags(folder), names["tokenizer"]).net
    families.same(families.logprobs_of(names["model"]), families.logprobs_of(ours))


def test_only_a_hub_name_is_a_base_model_and_text_stays_text(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "outputs/sft").mkdir(parents=True)
    names = ["gpt2", "org/a-1.5b", "outputs/sft", "./a", "/a", "a/b/c", "a b"]
    assert list(filter(hub_name, names)) == names[:2]
    assert code("a`|\n<b>") == "`a   <b>`"
    card = saving.model_card
    monkeypatch.setattr(saving, "model_card", lambda *a: card(*a[:3], "org/base", a[4]))
    stops = ["\n```\n<script>", "/end"]
    result = ModelCard.load(train("sft", stop_sequences=stops, max_steps=1) / "README.md")
    assert result.data.base_model == "org/base"
    assert f"\nstop_sequences = {json.dumps(stops)}\n" in result.text


def test_only_an_unedited_card_is_replaced(train, capsys):
    folder = train("sft", max_steps=1)
    path, again = folder / "README.md", {"overwrite_output_dir": True, "max_steps": 1}
    train("orpo", folder, **again)
    assert b"train_orpo.py" in (card := path.read_bytes())
    for mine in (card.replace(b"## Use", b"## Usage"), b"\xffmine"):
        path.write_bytes(mine)
        train("sft", folder, **again)
        assert path.read_bytes() == mine and "is your own" in capsys.readouterr().err


@pytest.mark.parametrize("script", ["sft", "reward"])
def test_the_cards_settings_repeat_the_run(train, saved, tmp_path, monkeypatch, script):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(saved(), "model")
    rows = [{"ask": row.pop("prompt")} | row for row in tiny.pairs()]
    flags = {
        "data": tiny.write("a.jsonl", rows),
        "validation_file": tiny.write("b.jsonl", rows[:2]),
    }
    flags |= {"template_name": "hh", "rename_columns": "ask=prompt", "model": "model"}
    folder = train(script, max_steps=None, num_train_epochs=1, **flags)
    settings = re.search("```toml(.*?)```", (folder / "README.md").read_text("utf-8"), re.DOTALL)[1]
    (tmp_path / "again.toml").write_text(settings, encoding="utf-8")
    running.call(script, ["--config", "again.toml", "--output_dir", "again", "--device", "cpu"])
    running.assert_identical(tmp_path / "again", folder)


def test_the_card_counts_the_steps_before_a_break(train, tmp_path):
    script = running.edited("sft", tmp_path, ("run.log(totals)", "if step == 2: break"))
    text = (train(script, max_steps=50) / "README.md").read_text(encoding="utf-8")
    assert "\n2 steps (the script ended before step 50)" in text


def test_the_code_for_an_adapter_on_a_classifier_of_two_labels(train, saved, monkeypatch):
    pytest.importorskip("peft")
    monkeypatch.chdir(folder := train("reward", model=saved("bert", ("no", "yes")), use_peft=True))
    text = (folder / "README.md").read_text(encoding="utf-8")
    exec(re.search("```python(.*?)```", text, re.DOTALL)[1], names := {})
    assert names["model"](**names["tokenizer"]("a", return_tensors="pt")).logits.shape == (1, 1)


def test_the_card_of_an_ilql_script_that_has_no_sampling_flags(train, monkeypatch):
    card = saving.model_card
    monkeypatch.setattr(saving, "model_card", lambda _, *rest: card(TrainingFlags(), *rest))
    text = (train("ilql", max_steps=1) / "README.md").read_text(encoding="utf-8")
    assert "load_steering(model, path, beta=1)" in text and "top_k=0, max_new_tokens=256" in text


def test_a_flag_that_a_copy_adds_is_not_published(train, tmp_path):
    own = '    """ORPO"""\n'
    script = running.edited(
        "orpo", tmp_path, (own, f"{own}    key: str = flag('', '')\n    pin: int = 0\n")
    )
    text = (train(script, key="sk-1", pin=98765, beta=3) / "README.md").read_text(encoding="utf-8")
    assert "sk-1" not in text and "98765" not in text and "\nbeta = 3.0\n" in text


def test_every_flag_of_our_own_scripts_is_published():
    for path in [*running.ROOT.glob("train_*.py"), *running.ROOT.glob("examples/train_*.py")]:
        flags = declared(running.module_of(running.kind_of(path)).Args)
        assert all(is_public(name, group) for name, (group, _) in flags.items()), path
