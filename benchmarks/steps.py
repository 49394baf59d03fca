"""Seconds a step and peak memory, beside the peers: as installed, and with glibc tuned."""

import statistics
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from benchmarks import common
from benchmarks.jobs import Job, offline_job, ppo_job

WARM_UP = 2


def matmul_rate(dtype: str) -> float:
    x = torch.randn(2048, 2048, dtype=getattr(torch, dtype))
    return 2 * 2048**3 / common.race({"rate": lambda: x @ x}, repeats=20)["rate"]


def check_agreement(name: str, ours: list[dict[str, Any]], theirs: list[dict[str, Any]]) -> None:
    """To bf16's rounding. PPO's samples are random, so the first batch's log-prob stands in."""
    if name == "ppo":
        common.largest_gap(ours[:1], theirs[:1], "objective/entropy", at_most=0.2)
    else:
        common.largest_gap(ours, theirs, "loss", at_most=0.03)
        common.largest_gap(ours[:1], theirs[:1], "grad_norm", at_most=0.1)


def compare(name: str, job: Job, work: Path, rounds: int) -> list[Any]:
    times: dict[str, list[float]] = defaultdict(list)
    peaks: dict[str, float] = defaultdict(float)
    shares = []
    for _ in range(rounds):
        for setting, environment in (("installed", {}), ("tuned", common.TUNED)):
            ours, theirs = work / f"{name}-ours", work / f"{name}-peer"
            peak = {"ours": common.train(job.script, ours, environment, device="cpu", **job.flags)}
            rate = matmul_rate(job.flags["torch_dtype"])
            peak["peer"] = common.execute([*job.peer, theirs], environment)[1]
            logs = {"ours": common.read_steps(ours), "peer": common.read_steps(theirs)}
            check_agreement(name, *logs.values())
            for side, log in logs.items():
                times[f"{side} {setting}"] += [row["step_time"] for row in log[WARM_UP:]]
                peaks[f"{side} {setting}"] = max(peaks[f"{side} {setting}"], peak[side])
            shares.append(
                sum(job.flops[WARM_UP:])
                / sum(r["step_time"] for r in logs["ours"][WARM_UP:])
                / rate
            )

    median = {key: statistics.median(seconds) for key, seconds in times.items()}
    row: list[Any] = [name]
    for setting in ("installed", "tuned"):
        for key in (f"ours {setting}", f"peer {setting}"):
            row.append(f"{median[key]:.2f} ({min(times[key]):.1f}–{max(times[key]):.1f})")
        row.append(f"{median[f'peer {setting}'] / median[f'ours {setting}']:.2f}×")
    ours_peak, peer_peak = peaks["ours installed"], peaks["peer installed"]
    memory = f"{ours_peak:.1f} of {peer_peak:.1f} ({ours_peak / peer_peak:.0%})"
    return [*row, memory, f"{statistics.fmean(shares):.0%}"]


def main() -> None:
    parser = common.options(__doc__, "alpaca", "hh", "imdb")
    parser.add_argument("--jobs", nargs="+", default=["sft", "orpo", "ppo", "ilql"])
    parser.add_argument("--steps", type=int, default=7, help=f"of which {WARM_UP} warm up")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default=common.DTYPE)
    args = parser.parse_args()
    rows = []
    for name in args.jobs:
        if name == "ppo":
            job = ppo_job(args.imdb, args.work, args.steps, dtype=args.dtype)
        else:
            data = args.alpaca if name == "sft" else args.hh
            job = offline_job(name, data, args.work, args.steps, args.dtype)
        rows.append(compare(name, job, args.work, args.rounds))
        print(rows[-1], file=sys.stderr, flush=True)
    print(
        f"{args.dtype} matrix products: {matmul_rate(args.dtype) / 1e9:.0f} GFLOP/s. "
        "Median seconds a step, and their range:"
    )
    header = [
        "job",
        "ours",
        "peer",
        "faster",
        "ours, tuned",
        "peer, tuned",
        "faster",
        "peak GB",
        "of matmul rate",
    ]
    common.table(header, rows)


if __name__ == "__main__":
    main()
