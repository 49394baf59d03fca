"""SmolLM2-135M-Instruct on SVAMP, in the two tracks of docs/svamp.md."""

import argparse
import sys
from pathlib import Path

import numpy as np

from benchmarks import common
from benchmarks.svamp_methods import METHODS, Study
from recipes import svamp
from rlhf import UserError

PUBLISHED = {"Toolformer, 6.7B, zero-shot": 29.4, "Graph2Tree on RoBERTa": 43.8}
PUBLISHED["MsAT on RoBERTa"] = 48.9
LABELS = {
    "rule": "a rule with no model",
    "start": "SFT on 256 equations",
    "retries": "256 equations, then its own right answers",
    "equations": "SFT on all the equations",
    "open": "SFT on all equations and 8,000 model-written rows",
    "PPO": "256 equations, then PPO",
    "GRPO": "256 equations, then GRPO",
}


def outcomes(study: Study, method: str, seeds: list[int], parts: list[str]) -> np.ndarray:
    """[seeds, problems]: 100 where the answer is right, and otherwise 0."""
    seeds = [0] if method in ("rule", "start") else seeds
    runs = [[study.test(method, seed, part) for part in parts] for seed in seeds]
    return 100.0 * np.array([np.concatenate(run) for run in runs])


def standard_error(by_problem: np.ndarray) -> float:
    return by_problem.std(ddof=1) / len(by_problem) ** 0.5


def percent(by_problem: np.ndarray) -> str:
    return f"{by_problem.mean():.1f} ± {standard_error(by_problem):.1f}"


def report(study: Study, method: str, rival: str, seeds: list[int], parts: list[str]) -> list[str]:
    """A row of the table. Its errors are those of the problems, once the seeds are averaged."""
    by_part = [outcomes(study, method, seeds, [part]) for part in parts]
    cells = [percent(part.mean(0)) for part in by_part]
    right = np.hstack(by_part)
    gain = right.mean(0) - outcomes(study, rival, seeds, parts).mean(0)
    by_seed = ", ".join(f"{share:.1f}" for share in right.mean(1))
    cost = ", ".join(f"{tokens / 1000:.0f}k" for tokens in study.cost(method, seeds[0]))
    return [method, *cells, percent(right.mean(0)), by_seed, percent(gain), cost]


def draw(results: dict[str, tuple[float, float]], path: Path) -> None:
    """A bar for each method's accuracy and standard error, among the published figures."""
    bars = [(share, 0.0, f"{name} (published)", "0.75") for name, share in PUBLISHED.items()]
    for method, (share, error) in results.items():
        bars.append((share, error, LABELS.get(method, method), "C1" if method == "rule" else "C0"))
    shares, errors, labels, colours = zip(*sorted(bars), strict=True)
    figure, axis = common.figure(1)
    figure.set_figwidth(7.5)
    drawn = axis.barh(labels, shares, xerr=errors, color=colours)
    axis.bar_label(drawn, fmt="%.1f", padding=4)
    axis.set(xlabel="accuracy, %. Blue: SmolLM2-135M with a calculator", xlim=(0, max(shares) + 7))
    figure.savefig(path)


def options() -> argparse.ArgumentParser:
    parser, methods = common.options(__doc__), ["rule", *METHODS]
    parser.add_argument("--data", type=Path, help="a folder with both files; else they download")
    parser.add_argument("--only", nargs="+", choices=methods, default=methods)
    parser.add_argument("--against", choices=methods, default="start", help="for the paired gain")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--tuning", action="store_true", help="test only on the tuning fifth")
    parser.add_argument("--picture", type=Path, help="a PNG file, in which to draw the results")
    return parser


def main() -> None:
    args = options().parse_args()
    try:
        data = args.data or svamp.download(args.work / "svamp/data")
        problems, left_out = svamp.training_problems(data)
        study = Study(problems, svamp.svamp_problems(data), args.work.resolve() / "svamp")
    except UserError as error:
        sys.exit(f"error: {error}")
    reasons = "; ".join(f"{count}, as {why}" for why, count in left_out.items())
    print(f"{len(problems)} training problems. Left out: {reasons}.\n")
    parts = ["tuning"] if args.tuning else ["tuning", "others"]
    header = ["% right", *parts, "all of these", "by seed", f"gain on {args.against}"]
    common.table([*header, "tokens sampled, trained"], [])
    for method in args.only:
        common.row(report(study, method, args.against, args.seeds, parts))
    if args.picture:
        right = {x: outcomes(study, x, args.seeds, parts).mean(0) for x in args.only}
        draw({x: (y.mean(), standard_error(y)) for x, y in right.items()}, args.picture)


if __name__ == "__main__":
    main()
