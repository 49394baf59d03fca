"""Seconds a step and peak memory, compared with TRL. Both sides get the same tuned allocator."""

import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

from benchmarks import common
from benchmarks.jobs import Job, grpo_job, offline_job
from rlhf.run.metrics import mean_of

WARM_UP = 1
JOBS = ["sft", "orpo", "dpo", "grpo", "grpo-long", "grpo-tied"]
HEADER = ["job", "our seconds", "TRL's", "faster", "peak GB", "our share of the matmul rate"]


def check_agreement(ours: list[dict[str, Any]], theirs: list[dict[str, Any]]) -> None:
    """To bf16's rounding. Rollouts are random, so their length stands in."""
    if "response_length" in theirs[0]:
        means = [[mean_of(log) | {"step": len(log)}] for log in (ours, theirs)]
        common.largest_gap(means[0], means[1], "response_length", at_most=0.1)
    else:
        common.largest_gap(ours, theirs, "loss", at_most=0.03)
        common.largest_gap(ours[:1], theirs[:1], "grad_norm", at_most=0.1)


def compare(name: str, job: Job, work: Path, rounds: int) -> list[Any]:
    times: dict[str, list[float]] = defaultdict(list)
    peaks: dict[str, float] = defaultdict(float)
    shares, environment = [], common.TUNED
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
    return [name, *spans, faster, memory, share]


def main() -> None:
    parser = common.options(__doc__, "alpaca", "hh")
    parser.add_argument("--jobs", nargs="+", default=JOBS, choices=JOBS)
    parser.add_argument("--steps", type=int, default=7, help=f"of which {WARM_UP} warms up")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default=common.DTYPE)
    args = parser.parse_args()
    print(f"{args.dtype} matrix products: {common.matmul_rate(args.dtype) / 1e9:.0f} GFLOP/s")
    common.table(HEADER, [])
    for name in args.jobs:
        if name.startswith("grpo"):
            job = grpo_job(name, args.work, args.steps, args.dtype)
        else:
            data = args.alpaca if name == "sft" else args.hh
            job = offline_job(name, data, args.work, args.steps, args.dtype)
        common.row(compare(name, job, args.work, args.rounds))


if __name__ == "__main__":
    main()
