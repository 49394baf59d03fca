"""The SVAMP benchmark, on files of its layout that the tests write."""

import hashlib
import json
import re
from collections import Counter

import pytest
from transformers import AutoTokenizer

from benchmarks import common
from benchmarks import svamp as benchmark
from benchmarks import svamp_methods as methods
from recipes import stories, svamp
from rlhf import UserError
from rlhf.checkers import calculate
from tests import running, tiny

TRAIN = """Question,Numbers,Equation,Answer
ada has number0 figs . she eats number1 . how many are left ?,7.0 2.0,- number0 number1,5.0
Ada has number0 figs . she eats number1 . how many are left,7.0 2.0,- number0 number1,5.0
leo 's number0 trays hold number1 ?,3.0 4.0,+ number0 number1,12.0
it costs $ number0 less number1 for number2 ?,10.5 2.0 4.0,* - number0 number1 number2,34.0
"""
TEST = [{"Body": "Mei has 3 kites and 8 comics.", "Question": "How many more?", "Answer": 5.0}]


@pytest.fixture
def source(tmp_path, monkeypatch):
    files = {svamp.TRAIN: TRAIN.encode(), svamp.TEST: json.dumps(TEST).encode()}
    for name, content in files.items():
        (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "source" / name).write_bytes(content)
        monkeypatch.setitem(svamp.SHA256, name, hashlib.sha256(content).hexdigest())
    monkeypatch.setattr(svamp, "SOURCE", (tmp_path / "source").as_uri())
    return tmp_path / "source"


def test_the_files_become_plain_problems_and_every_row_is_counted(source, tmp_path):
    folder = svamp.download(tmp_path / "data")
    problems, left_out = svamp.training_problems(folder)
    assert [list(row.values()) for row in problems] == [
        ["Problem: Ada has 7 figs. She eats 2. How many are left?\nCalculation:", " 7 - 2", 5],
        ["Problem: It costs $10.5 less 2 for 4?\nCalculation:", " (10.5 - 2) * 4", 34],
    ]
    assert sorted(left_out.values()) == [1, 1]
    [row] = svamp.svamp_problems(folder)
    assert svamp.without_a_model(row["prompt"]) == "8 - 3" and row["result"] == 5


def test_a_changed_or_absent_file_is_refused(source, tmp_path):
    (source / svamp.TEST).write_bytes(b"[]")
    with pytest.raises(UserError, match=r"checksum of SVAMP\.json"):
        svamp.svamp_problems(source)
    (source / svamp.TEST).unlink()
    with pytest.raises(UserError, match="Give --data"):
        svamp.download(tmp_path / "data")


def test_the_checker_evaluates_the_last_line():
    said = [" (7 - 2) * 1", "so:\n10 / 2", "7 - 2\n7 + 2", "five", "5 / 0", ""]
    assert svamp.correct(said, [5] * 6) == [1, 1, 0, 0, 0, 0]


@pytest.mark.parametrize("seed", range(3))
def test_a_story_gives_every_number_that_its_calculation_uses(seed):
    rows, spare = stories.problems(1000, seed), 0
    for problem, calculation in rows:
        told, used = (set(re.findall(r"\d+", text)) for text in (problem, calculation))
        result = calculate(calculation)
        assert used <= told and result > 0 and result == int(result), problem
        assert problem.endswith("?") and not re.search(r"[{}/]", problem)
        spare += told != used
    assert spare > 400 and rows == stories.problems(1000, seed)


def test_every_method_runs_and_the_first_track_sees_few_equations(saved, tmp_path, monkeypatch):
    def here(command, environment=None):
        script = command[2].rpartition("train_")[2]
        running.call(script, command[3:])
        return "", 0

    monkeypatch.setattr(common, "execute", here)
    monkeypatch.setattr(methods, "EQUATIONS", 4)
    monkeypatch.setattr(methods, "STORIES", 2)
    # A random model is never right, so the checker here pays for what it can do.
    (checker := tmp_path / "checker.py").write_text(
        "def correct(completions, result): return [len(text) % 2 for text in completions]"
    )
    for flags in (methods.CHECKER, methods.ONLINE):
        monkeypatch.setitem(flags, "reward_fn", f"{checker}:correct")
    monkeypatch.setitem(methods.ROOM, "stop_sequences", list("aeiou"))
    rows = [{"prompt": x["prompt"], "completion": " 1 + 1", "result": 2} for x in tiny.pairs()]
    tests = [{"prompt": f"{n} and 2", "result": 1} for n in [3, 3, 4, 4, 4] * 2]
    study = methods.Study(rows[:20], tests, tmp_path, saved("llama"))

    parts = ["tuning", "others"]
    want = ["rule", "100.0 ± 0.0", "25.0 ± 16.4", "40.0 ± 16.3", "40.0", "0.0 ± 0.0", "0k, 0k"]
    assert benchmark.report(study, "rule", "rule", [0, 1], parts) == want
    for method in methods.METHODS:
        assert len(study.test(method, 0, "others")) == 8
    assert len(common.read_log(tmp_path, "equations")) == 4
    for name in ("results", "log-0-problems", "round-0-0-problems"):
        assert {*common.read_log(tmp_path, name)[0]} == {"prompt", "result"}

    # Four rows of the start, each with an answer and its end, for two epochs.
    answer = AutoTokenizer.from_pretrained(study.start).encode(" 1 + 1", add_special_tokens=False)
    sampled, by_start = study.cost("start", 0)
    assert (sampled, by_start) == (0, 2 * 4 * (len(answer) + 1))
    sampled, trained = study.cost("GRPO", 0)
    assert 16 * methods.SAMPLES <= sampled == trained - by_start


def test_retries_spend_no_more_samples_and_only_on_what_is_unsolved(tmp_path, monkeypatch):
    """Problem n is first solved by its nth sample."""
    drawn = Counter()

    def draw(name, problems, count, seed):
        def sample(n):
            drawn[n] += 1
            return {"completion": "found", "reward": int(drawn[n] >= n), "ended": True}

        return [[sample(row["prompt"]) for _ in range(count)] for row in problems]

    monkeypatch.setattr(methods, "EQUATIONS", 0)
    monkeypatch.setattr(methods.Study, "start", None)
    rows = [{"prompt": n, "completion": "secret"} for n in (1, 2, 5, 99)]
    study = methods.Study(rows, [], tmp_path)
    study.draw, study.train = draw, lambda *args, **flags: None
    methods.retries(study, 0)
    assert drawn == {1: 2, 2: 2, 5: 6, 99: 22} and drawn.total() == 4 * methods.SAMPLES
    found = Counter(tuple(row.values()) for row in common.read_log(tmp_path, "found-0"))
    assert found == {(1, "found"): 1, (2, "found"): 1, (5, "found"): 2}


def test_a_gain_is_paired_by_problem_after_the_seeds_are_averaged(tmp_path):
    right = {("start", 0): [1, 0, 0, 1], ("GRPO", 0): [1, 1, 0, 1], ("GRPO", 1): [1, 0, 1, 1]}
    study = methods.Study([], [], tmp_path)
    study.test, study.cost = lambda *run: right[run[:2]], lambda *run: (2400, 700)
    cells = benchmark.report(study, "GRPO", "start", [0, 1], ["tuning"])
    assert cells[2:] == ["75.0 ± 14.4", "75.0, 75.0", "25.0 ± 14.4", "2k, 1k"]
