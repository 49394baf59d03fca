import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from huggingface_hub import ModelCard

from rlhf.flags import TrainingFlags
from rlhf.flags.values import declared, is_public
from rlhf.pretrained import load_policy
from rlhf.report.__main__ import write_report
from rlhf.run.saving import saver
from rlhf.run.saving.model_card import code, hub_name
from tests import families, running, tiny
from tests.run.test_lost_work import after_step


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
    monkeypatch.setattr(saver.HubNames, "of", lambda _: saver.HubNames("org/base", None))
    assert ModelCard.load(train("sft", max_steps=1) / "README.md").data.base_model == "org/base"


@pytest.mark.parametrize("use_peft", [False, True])
def test_folders_that_are_renamed_during_the_run_are_not_published(
    train, saved, tmp_path, monkeypatch, use_peft
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(saved(), "clients/model")
    tiny.write("clients/rows.jsonl", tiny.pairs())
    after_step(monkeypatch, 1, lambda: os.rename("clients", "moved"))
    flags = {"model": "clients/model", "train_file": None, "dataset_name": "clients/rows.jsonl"}
    assert "clients" not in (train("sft", use_peft=use_peft, **flags) / "README.md").read_text(
        "utf-8"
    )


def test_only_an_unedited_card_is_replaced(train, capsys):
    folder = train("sft", max_steps=1)
    path, again = folder / "README.md", {"overwrite_output_dir": True, "max_steps": 1}
    train("orpo", folder, **again)
    assert b"train_orpo.py" in (card := path.read_bytes())
    for mine in (card.replace(b"## Use", b"## Usage"), b"\xffmine"):
        path.write_bytes(mine)
        train("sft", folder, **again)
        assert path.read_bytes() == mine and "is your own" in capsys.readouterr().err


def test_the_code_for_an_adapter_on_a_classifier_of_two_labels(train, saved, monkeypatch):
    pytest.importorskip("peft")
    start = saved("bert", ("no", "yes"), problem_type="single_label_classification")
    monkeypatch.chdir(folder := train("reward", model=start, use_peft=True))
    text = (folder / "README.md").read_text(encoding="utf-8")
    exec(re.search("```python(.*?)```", text, re.DOTALL)[1], names := {})
    assert names["model"](**names["tokenizer"]("a", return_tensors="pt")).logits.shape == (1, 1)


def test_the_card_of_an_ilql_script_that_has_no_sampling_flags(train, monkeypatch):
    card = saver.model_card
    monkeypatch.setattr(saver, "model_card", lambda _, *rest: card(TrainingFlags(), *rest))
    text = (train("ilql", max_steps=1) / "README.md").read_text(encoding="utf-8")
    assert "load_steering(model, path, beta=4)" in text and "top_k=0, max_new_tokens=256" in text


def test_a_flag_that_a_copy_adds_is_not_published(argv, tmp_path):
    own = '    """ORPO"""\n'
    script = running.edited(
        "orpo", tmp_path, (own, f"{own}    key: str = flag('', '')\n    pin: int = 0\n")
    )
    words = argv(script, out := tmp_path / "out", key="sk-123", pin=98765, report_to="wandb")
    subprocess.run([sys.executable, script, *words], check=True, cwd=running.ROOT)
    write_report([out], out / "report.html")
    assert "98765" not in (out / "README.md").read_text(encoding="utf-8")
    uploaded = [*out.glob("wandb/*run-*/*.wandb"), *out.glob("wandb/*run-*/files/*.*")]
    assert uploaded
    for path in [out / "README.md", out / "report.html", *uploaded]:
        assert b"sk-123" not in path.read_bytes(), path


def test_every_flag_of_our_own_scripts_is_published():
    for path in [*running.ROOT.glob("train_*.py"), *running.ROOT.glob("examples/train_*.py")]:
        flags = declared(running.module_of(running.kind_of(path)).Args)
        assert all(map(is_public, flags)), path
