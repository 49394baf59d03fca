import importlib.util
import json
import re

import pytest

import sample
from rlhf.flags import parse
from rlhf.flags.parser import ALWAYS_ON, TRL_FLAGS, declared
from rlhf.messages import UserError
from tests.running import ROOT, SCRIPTS, module_of

BASE = "--model_name m --train_file d"


def flags(line, script="sft"):
    return parse(module_of(script).Args, line.split(), demo=script)


def test_spellings():
    args = flags("--model-name=m --data_name d --max_source_length 9 --use-peft --merge_lora False --target_modules a,b --max_target_length 5 --stop_sequences A,B C")  # fmt: skip  # noqa: E501
    assert (args.model_name_or_path, args.dataset_name, args.max_prompt_length) == ("m", "d", 9)
    assert (args.use_peft, args.merge_lora, args.max_new_tokens) == (True, False, 5)
    assert (args.target_modules, args.stop_sequences) == (["a", "b"], ["A,B", "C"])


@pytest.mark.parametrize(
    "script, line, message",
    [
        ("sft", "--learning_rat 1", "Did you mean --learning_rate"),
        ("sft", "--learning_rate fast", "--learning_rate: takes a number"),
        ("sft", "--learning_rate nan", "finite"),
        ("sft", "--batch_size 0", "at least 1"),
        ("sft", "--use_peft maybe", "true or false"),
        ("sft", "--lr_scheduler_type step", "cosine"),
        ("sft", "--optim sgd", "always AdamW"),
        ("sft", "--dataset_name x", "contradict"),
        ("sft", "--load_in_4bit", "--use_peft"),
        ("sft", "--load_in_4bit --load_in_8bit --use_peft", "contradict"),
        ("sft", "--use_peft --num_layers_unfrozen 1", "only one"),
        ("sft", "--batch_size 3 --per_device_train_batch_size 2", "only one"),
        ("sft", "--resume", "--output_dir"),
        ("sft", "--reward_label X", "needs --reward_model"),
        ("sft", "--do_train false", "--max_steps 0"),
        ("grpo", "--num_generations 8", "ours is --group_size. "),
        ("sft", "--num-generations 8", "--group_size, which this script does not take"),
        ("dpo", "--bf16", "--torch_dtype bfloat16"),
        ("sft", "--packing", "always on"),
        ("ilql", "--tau 1", "below 1"),
        ("ppo", "", "no reward"),
        ("ppo", "--reward_fn f --top_k 5", "from the policy itself"),
        ("ppo", "--reward_fn f --temperature 0", "from the policy itself"),
        ("ppo", "--reward_fn f --batch_size 4 --mini_batch_size 17", "--mini_batch_size"),
    ],
)
def test_bad_flags(script, line, message):
    with pytest.raises(UserError, match=message):
        flags(f"{BASE} {line}", script)


@pytest.mark.parametrize("line", ["--model_name m", "--train_file d"])
def test_half_a_command_points_to_the_recipes(line):
    with pytest.raises(UserError, match="recipes"):
        flags(line)


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match="pip install wandb"):
        flags(f"{BASE} --log_with wandb")


def test_duration_and_batch(monkeypatch):
    assert flags(BASE).max_steps is None and flags(f"{BASE} --reward_fn f", "ppo").max_steps == 200
    assert flags(f"{BASE} --reward_fn f --num_train_epochs 2", "ppo").max_steps is None
    assert flags(f"{BASE} --num_train_epochs 2 --max_steps 5").max_steps == 5
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert flags(f"{BASE} --gradient_accumulation_steps 2").batch_size == 8 * 2 * 3
    assert flags(f"{BASE} --batch_size 5").batch_size == 5
    ppo = flags(f"{BASE} --reward_fn f", "ppo")
    assert (ppo.batch_size, ppo.rollouts_per_update) == (24, 24)
    assert flags(f"{BASE} --reward_fn f --batch_size 16", "ppo").rollouts_per_update == 16


def test_flags_override_a_config(tmp_path):
    config = tmp_path / "a.toml"
    (tmp_path / "d.jsonl").touch()
    text = 'model_name = "m"\ntrain_file = "d.jsonl"\nmax_steps = 9\n'
    text += "decode_beta = [0, -2.5]\ntwo_qs = false\n"
    config.write_text(text, encoding="utf-8")
    args = flags(f"--config {config}", "ilql")
    assert (args.train_file, args.decode_beta, args.two_qs) == (
        str(tmp_path / "d.jsonl"),
        [0, -2.5],
        False,
    )
    args = flags(f"--config {config} --dataset x --num_train_epochs 1", "ilql")
    assert (args.train_file, args.dataset_name, args.max_steps) == (None, "x", None)
    config.write_text("max_step = 9", encoding="utf-8")
    with pytest.raises(UserError, match="a.toml.*--max_steps"):
        flags(f"--config {config}")


@pytest.mark.parametrize("script", SCRIPTS)
def test_no_arguments_means_the_demo_and_help_all_shows_every_default(script, capsys):
    assert flags("", script) == flags("--config demo", script)
    assert "running the demo" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        flags("--help-all", script)
    text, names = capsys.readouterr().out, declared(module_of(script).Args)
    assert all(f"--{name} " in text for name in names)
    values = [getattr(module_of(script).Args(), name) for name in names]
    computed = {"batch_size", "mini_batch_size", "micro_batch_tokens", "sampling_batch_size"}
    computed = {*computed, "preprocessing_num_workers"} & names.keys()  # their 0 means not given
    assert text.count("(default:") == sum(x not in (None, "", []) for x in values) - len(computed)


def test_paths_in_a_config(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/elsewhere")
    (tmp_path / "part-1.jsonl").touch()
    text = 'model_name = "m"\ntrain_file = "part-*.jsonl"\noutput_dir = "~/out"\n'
    (tmp_path / "a.toml").write_text(text, encoding="utf-8")
    args = flags(f"--config {tmp_path}/a.toml")
    assert (args.train_file, args.output_dir) == (f"{tmp_path}/part-*.jsonl", "/elsewhere/out")


@pytest.mark.parametrize("stops", [[], ["---"], ["-x", "--seed", "a=b", "\n\n"]])
def test_a_list_in_a_config_may_hold_any_text(tmp_path, stops):
    (tmp_path / "a.toml").write_text(f"stop_sequences = {json.dumps(stops)}", encoding="utf-8")
    assert flags(f"{BASE} --config {tmp_path}/a.toml").stop_sequences == stops


def test_a_list_for_a_single_value_is_refused(tmp_path):
    (tmp_path / "a.toml").write_text("seed = [1, 2]", encoding="utf-8")
    with pytest.raises(UserError, match="a.toml: seed takes one value"):
        flags(f"{BASE} --config {tmp_path}/a.toml")


def test_a_setting_without_effect_is_named(tmp_path, capsys):
    (tmp_path / "a.toml").write_text('config = "b.toml"', encoding="utf-8")
    flags(f"{BASE} --config {tmp_path}/a.toml --batch_size 8 --gradient_accumulation_steps 4")
    printed = capsys.readouterr().err
    assert "cannot include another" in printed and "does not multiply" in printed


def test_only_a_path_has_its_home_expanded(monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    text = "~/a http://b"
    words = [
        "--model_name",
        "~/model",
        "--prompt",
        text,
        "--system",
        text,
        "--stop_sequences",
        text,
    ]
    args = parse(sample.Args, [*words, "--reward_fn", "~/a.py:f", "--cache_dir", "~/c"])
    assert (args.prompt, args.system, args.stop_sequences) == (text, text, [text])
    paths = (args.model_name_or_path, args.reward_fn, args.cache_dir)
    assert paths == ("/home/someone/model", "/home/someone/a.py:f", "/home/someone/c")


def test_trls_flags_lead_to_real_ones_and_stand_in_the_manual():
    ours = {name for script in [*SCRIPTS, "grpo"] for name in declared(module_of(script).Args)}
    page = (ROOT / "docs/migrating.md").read_text(encoding="utf-8")
    for theirs, flag_here in TRL_FLAGS.items():
        assert theirs not in ours and flag_here.split()[0][2:] in ours
        assert re.search(f"^\\|.*`{theirs}`.*\\|.*`{flag_here}", page, re.MULTILINE), theirs
    assert all(f"`{name}`" in page for name in ALWAYS_ON)


def test_a_stop_string_with_a_shells_backslash_gets_a_notice(capsys):
    for stop, notices in (("\nHuman:", 0), (r"\nHuman:", 1)):
        parse(sample.Args, ["--model_name", "m", "--stop_sequences", stop])
        assert capsys.readouterr().err.count("may not match") == notices
