"""Seconds a step and peak memory, beside the peers: as installed, and with glibc tuned."""

import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

from benchmarks import common
from benchmarks.jobs import Job, grpo_job, long_ppo_job, offline_job, ppo_job
from rlhf.run.metrics import mean_of

WARM_UP = 1
ENVIRONMENTS = {"installed": {}, "tuned": common.TUNED}
HEADER = ["job", "glibc", "our seconds", "the peer's", "faster", "peak GB", "of matmul rate"]


def check_agreement(ours: list[dict[str, Any]], theirs: list[dict[str, Any]]) -> None:
    """To bf16's rounding. Rollouts are random, so their log-prob or their length stands in."""
    if "response_length" in theirs[0]:
        means = [[mean_of(log) | {"step": len(log)}] for log in (ours, theirs)]
        common.largest_gap(means[0], means[1], "response_length", at_most=0.1)
    elif "objective/entropy" in ours[0]:
        common.largest_gap(ours[:1], theirs[:1], "objective/entropy", at_most=0.2)
    else:
        common.largest_gap(ours, theirs, "loss", at_most=0.03)
        common.largest_gap(ours[:1], theirs[:1], "grad_norm", at_most=0.1)


def compare(name: str, job: Job, work: Path, rounds: int, setting: str) -> list[Any]:
    times: dict[str, list[float]] = defaultdict(list)
    peaks: dict[str, float] = defaultdict(float)
    shares, environment = [], ENVIRONMENTS[setting]
    for _ in range(rounds):
        ours, theirs = work / f"{name}-ours", work / f"{name}-peer"
        peak = {"ours": common.train(job.script, ours, environment, device="cpu", **job.flags)}
        rate = common.matmul_rate(job.flags["torch_dtype"])
        peak["peer"] = common.execute([*job.peer, theirs], environment)[1]
        logs = {"ours": common.read_steps(ours), "peer": common.read_steps(theirs)}
        check_agreement(*logs.values())
        for side, log in logs.items():
            times[side] += [row["step_time"] for row in log[WARM_UP:]]
            peaks[side] = max(peaks[side], peak[side])
        seconds = sum(row["step_time"] for row in logs["ours"][WARM_UP:])
        shares.append(sum(job.flops[WARM_UP:]) / seconds / rate)

    median = {side: statistics.median(seconds) for side, seconds in times.items()}
    spans = [f"{median[side]:.1f} ({min(x):.1f}–{max(x):.1f})" for side, x in times.items()]
    memory = f"{peaks['ours']:.1f}, {peaks['peer']:.1f} ({peaks['ours'] / peaks['peer']:.0%})"
    faster = f"{median['peer'] / median['ours']:.2f}×"
    share = f"{statistics.fmean(shares):.0%}" if job.flops else ""
    return [name, setting, *spans, faster, memory, share]


def main() -> None:
    parser = common.options(__doc__, "alpaca", "hh", "imdb")
    names = ["sft", "orpo", "ilql", "ppo", "ppo-long", "grpo"]
    parser.add_argument("--jobs", nargs="+", default=names, choices=names)
    parser.add_argument("--settings", nargs="+", default=list(ENVIRONMENTS), choices=ENVIRONMENTS)
    parser.add_argument("--steps", type=int, default=7, help=f"of which {WARM_UP} warms up")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default=common.DTYPE)
    args = parser.parse_args()
    print(f"{args.dtype} matrix products: {common.matmul_rate(args.dtype) / 1e9:.0f} GFLOP/s")
    common.table(HEADER, [])
    for name in args.jobs:
        if name == "ppo":
            job = ppo_job(args.imdb, args.work, args.steps, dtype=args.dtype)
        elif name == "ppo-long":
            job = long_ppo_job(args.imdb, args.work, args.steps, args.dtype)
        elif name == "grpo":
            job = grpo_job(args.work, args.steps, args.dtype)
        else:
            data = args.alpaca if name == "sft" else args.hh
            job = offline_job(name, data, args.work, args.steps, args.dtype)
        for setting in args.settings:
            common.row(compare(name, job, args.work, args.rounds, setting))


if __name__ == "__main__":
    main()
