import random
import subprocess
import sys

import numpy as np
import pytest

from benchmarks import common, gpu_check, gpu_speed, learn_walks
from benchmarks.headline_ranking import ab_test, linear_scores, ranking
from benchmarks.headline_writing import variety
from tests import launches, running
from tests.running import ROOT, SCRIPTS


def test_gpu_check_runs_on_the_cpu():
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--tiny"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for script in SCRIPTS:
        assert f"| train_{script}.py | ok |" in done.stdout


@pytest.mark.parametrize(
    "name, stand_in",
    [
        ("rlhf.fast.probes.why_not_packed", lambda *_: "a leak"),
        ("rlhf.fast.decoders.why_not_decoded", lambda *_: "other logits"),
    ],
)
def test_gpu_check_fails_when_a_fast_path_turns_itself_off(monkeypatch, capsys, name, stand_in):
    monkeypatch.setattr(name, stand_in)
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--tiny", "--only", "fast paths"])
    with pytest.raises(SystemExit, match="True"):
        gpu_check.main()
    assert "| fast paths | FAILED |" in capsys.readouterr().out


@pytest.mark.parametrize("wrong", [2.1, float("nan")])
def test_a_disagreement_ends_a_benchmark(wrong):
    ours, theirs = ([{"step": 1, "loss": 1.0}, {"step": 2, "loss": x}] for x in (2.01, 2.0))
    assert common.largest_gap(ours, theirs, "loss", at_most=0.01) == pytest.approx(0.005)
    with pytest.raises(SystemExit, match="at step 2"):
        common.largest_gap([ours[0], {"step": 2, "loss": wrong}], theirs, "loss", at_most=0.01)


def test_the_optimality_of_a_walk():
    graph = {"a": "a", "b": "ac", "c": "b"}
    walks = ["a", "cba", "ab", "cbc", "ca"]
    assert learn_walks.optimality(["b"] * 5, walks, [graph]) == pytest.approx([1, 6 / 8, 1, 0, 0])
    graph, rows = learn_walks.make_task(random.Random(0))
    assert len(learn_walks.shortest(graph)) == 21 and {0, 1} < {row["reward"] for row in rows}


@pytest.mark.parametrize("script", SCRIPTS)
def test_no_script_waits_for_the_device_between_micro_batches(saved, pairs_file, tmp_path, script):
    flags = {"model_name": saved("llama"), "train_file": pairs_file}
    count, waits = launches.count(script, tmp_path, **flags)
    assert count > 100 and waits == 0


@pytest.mark.parametrize(
    "wait",
    ["loss.item()", "batch.seq[batch.is_last]", "batch.seq.tolist()", "loss.to(loss.device)"],
)
def test_a_wait_would_be_counted(saved, pairs_file, tmp_path, monkeypatch, wait):
    line = "            scaler.scale(loss"
    copy = running.edited("sft", tmp_path, (line, f"            {wait}\n{line}"))
    monkeypatch.setitem(sys.modules, "train_sft", running.import_file(copy))
    assert launches.count("sft", tmp_path, model_name=saved("llama"), train_file=pairs_file)[1] == 1


def test_gpu_speed_runs_on_the_cpu(monkeypatch, capsys):
    monkeypatch.setattr("rlhf.fast.compile.OPTIONS", {"backend": "eager"})
    monkeypatch.setattr(gpu_speed, "tune_process", lambda: None)
    monkeypatch.setattr(sys, "argv", ["gpu_speed", "--tiny", "--scripts", "ilql"])
    gpu_speed.main()
    printed = capsys.readouterr().out
    assert printed.count("| ilql |") == 4 and "aten::mm" in printed and "| tiny |" in printed
    assert "in plain transformers" in printed and "time/sampling" in printed


def test_the_measures_of_headlines():
    clicks = {"a": ("x", -0.5), "bbb": ("x", 0.5), "cc": ("y", 0.1), "dddd": ("y", -0.1)}
    rated = [
        {"prompt": "p", "completion": text, "group": group, "reward": reward}
        for text, (group, reward) in clicks.items()
    ]
    sides = (("bbb", "a"), ("cc", "dddd"), ("a", "a"))
    pairs = [{"prompt": "p", "chosen": a, "rejected": b} for a, b in sides]
    by_length = ranking([1, 3, 2, 4], rated, pairs)
    assert [by_length[x] for x in ("accuracy", "clicks", "error")] == pytest.approx([0.5, 0.2, 0.3])
    a, bbb, cc, dddd = linear_scores(pairs, list(clicks))
    assert bbb > a and cc > dddd
    assert variety(["She said she said", "she left"]) == 3 / 4


@pytest.mark.parametrize("rates, gain", [((0.01, 0.01), 0), ((0.01, 0.03), 0.5)])
def test_the_ab_baseline_is_not_scored_on_the_readers_who_chose_its_winner(rates, gain):
    rng = np.random.RandomState(0)
    rated = [
        {"group": group, "impressions": 4000, "clicks": rng.binomial(4000, rate)}
        for group in range(500)
        for rate in rates
    ]
    assert ab_test(rated)["clicks"] == pytest.approx(gain, abs=0.025)
