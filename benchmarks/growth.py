"""How an SFT step grows with the batch and the sequence length, and how long starting takes."""

import random
import statistics
import sys
import time
from collections import defaultdict
from typing import Any

from benchmarks import common
from benchmarks.jobs import matrix_sizes

LAYERS = 6  # of distilgpt2
STEPS = {(20, 100): 6, (200, 100): 3, (2, 1000): 6}  # (rows, tokens in each) → steps in a run
ROUNDS = 3  # the cases take turns, as a machine's speed drifts


def main() -> None:
    work, rng, rows = common.options(__doc__).parse_args().work, random.Random(0), []
    blocks, hidden, vocabulary = matrix_sizes(common.DISTILGPT2)
    flags: dict[str, Any] = {"model_name_or_path": common.DISTILGPT2, "micro_batch_tokens": 1024}
    flags |= {"validation_split_percentage": 0, "num_eval_prompts": 0, "device": "cpu"}
    times: dict[tuple[int, int], list[float]] = defaultdict(list)
    peaks: dict[tuple[int, int], float] = defaultdict(float)
    for (size, length), steps in [*STEPS.items()] * ROUNDS:
        words = (rng.choices([" cat", " sat", " on", " it"], k=length - 1) for _ in range(size))
        texts = [{"text": "".join(row)} for row in words]
        flags["train_file"] = common.write_rows(work / "growth.jsonl", texts)
        peak = common.train("train_sft", work / "growth", batch_size=size, max_steps=steps, **flags)
        peaks[size, length] = max(peaks[size, length], peak)
        times[size, length] += [row["step_time"] for row in common.read_steps(work / "growth")[1:]]
    for (size, length), peak in peaks.items():
        seconds = statistics.median(times[size, length])
        attention = LAYERS * hidden * length / (blocks + hidden * vocabulary)
        rows.append(
            [size, length, seconds, round(1e6 * seconds / size / length), f"{attention:.0%}", peak]
        )
    common.table(
        ["rows", "tokens each", "seconds", "µs a token", "attention adds", "peak GB"], rows
    )

    script = [sys.executable, "train_sft.py"]
    to_help = common.race({"help": lambda: common.execute([*script, "--help"])}, repeats=3)["help"]
    began = time.time()
    common.train("train_sft", work / "growth", batch_size=1, max_steps=1, **flags)
    to_step = (work / "growth/args.json").stat().st_mtime - began  # written just before the loop
    print(f"start-up: {to_help:.1f} s to --help, {to_step:.1f} s to the first step")


if __name__ == "__main__":
    main()
