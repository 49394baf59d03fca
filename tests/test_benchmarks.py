import random
import subprocess
import sys

import pytest

from benchmarks import learn_walks
from tests.running import ROOT, SCRIPTS


def test_gpu_check_runs_on_the_cpu():
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--tiny"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(f"| train_{script}.py | ok" in done.stdout for script in SCRIPTS)


def test_the_optimality_of_a_walk():
    graph = {"a": "a", "b": "ac", "c": "b"}
    walks = ["a", "cba", "ab", "cbc", "ca"]
    assert learn_walks.optimality(["b"] * 5, walks, [graph]) == pytest.approx([1, 6 / 8, 1, 0, 0])
    graph, rows = learn_walks.make_task(random.Random(0))
    assert len(learn_walks.shortest(graph)) == 21 and {0, 1} < {row["reward"] for row in rows}
