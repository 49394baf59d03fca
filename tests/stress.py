"""Kill each script with SIGKILL at random moments, resume it each time, and compare the result.

python -m tests.stress          # 20 kills for each script, on one rank and on two
"""

import random
import sys
import tempfile
import time
from pathlib import Path

from tests import running, tiny


def logged_steps(folder):
    log = folder / "metrics.jsonl"
    return log.read_bytes().count(b"step_time") if log.exists() else 0


def kill_and_resume(script, words, folder, ranks, kills, rng):
    """`words(output)` is the command line. Returns how many kills fell inside a save."""
    calm, stormy, log = folder / "calm", folder / "stormy", folder / "log"
    more = [
        "--max_steps",
        str(3 * kills + 12),
        "--save_steps",
        "1",
        "--save_total_limit",
        "2",
        "--resume",
    ]
    running.Ranks(script, words(calm) + more, ranks, log).succeed()
    in_saves = 0
    for _ in range(kills):
        goal = logged_steps(stormy) + rng.choice(
            [0, 1, 1, 2] if kills > 1 else [2]
        )  # 0: while starting
        run = running.Ranks(script, words(stormy) + more, ranks, log)
        while run.alive() and logged_steps(stormy) < goal:
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.04))
        assert set(run.kill()) == {-9}, run.output
        in_saves += (stormy / ".partial").exists()
    run = running.Ranks(script, words(stormy) + more, ranks, log).succeed()
    assert "damaged" not in run.output
    running.assert_identical(stormy, calm)
    return in_saves


def main(kills=20):
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        model, data = tiny.save(root / "model"), tiny.write(root / "data.jsonl", tiny.pairs())
        for script in running.SCRIPTS:
            for ranks in (1, 2):
                (folder := root / f"{script}-{ranks}").mkdir()

                def words(output, script=script):
                    return running.command(
                        script, model, data, output, cache_dir=root, eval_steps=7
                    )

                rng = random.Random(folder.name)
                in_saves = kill_and_resume(script, words, folder, ranks, kills, rng)
                print(
                    f"{script} on {ranks}: identical after {kills} kills, {in_saves} inside a save"
                )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
