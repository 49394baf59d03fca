"""The sentiment job: our PPO beside TRL 0.9.6 on equal settings."""

import statistics
from pathlib import Path

import numpy as np

from benchmarks import common
from benchmarks.jobs import ppo_job

STEPS, SEEDS = 30, (0, 1, 2)


def run_all(imdb: str, work: Path, reuse: bool) -> dict[str, list[Path]]:
    folders: dict[str, list[Path]] = {}

    def due(label: str, name: str) -> Path | None:
        folders.setdefault(label, []).append(folder := work / "learn_ppo" / name)
        done = (folder / "metrics.jsonl").exists() and len(common.read_steps(folder)) == STEPS
        return None if reuse and done else folder

    for seed in SEEDS:
        job = ppo_job(imdb, work, STEPS, seed)
        if folder := due("TRL 0.9.6", f"trl-{seed}"):
            common.execute([*job.peer, folder], common.TUNED)
        if folder := due("TRL, sampling without dropout", f"trl-eval-{seed}"):
            common.execute([*job.peer, folder, "--no-dropout"], common.TUNED)
        if folder := due("ours, as TRL: no clipping", f"unclipped-{seed}"):
            # TRL keeps its parameters in an iterator, which its first clipping uses up.
            common.train(job.script, folder, max_grad_norm=0, **job.flags)
        if folder := due("ours, clipping gradients", f"ours-{seed}"):
            common.train(job.script, folder, **job.flags)
    return folders


def main() -> None:
    parser = common.options(__doc__, "imdb")
    parser.add_argument("--reuse", action="store_true", help="keep the runs that have finished")
    args = parser.parse_args()
    figure, axes = common.figure(3)
    rows = []
    for i, (label, folders) in enumerate(run_all(args.imdb, args.work, args.reuse).items()):
        logs = [common.read_steps(folder) for folder in folders]
        reward, kl = (
            np.array([[r[k] for r in log] for log in logs])
            for k in ("env/reward_mean", "objective/kl")
        )
        objective = reward - 0.2 * kl
        final = objective[:, -5:].mean(1)
        each = ", ".join(f"{x:.1f}" for x in final)
        rows.append(
            [label, reward[:, -5:].mean(), kl[:, -5:].mean(), statistics.fmean(final), each]
        )
        for axis, curves in zip(axes, (reward, kl, objective), strict=True):
            colour, steps = ("silver", "black", "C0", "C2")[i], range(1, STEPS + 1)
            axis.plot(steps, curves.mean(0), color=colour, label=label)
            low, high = curves.min(0), curves.max(0)
            axis.fill_between(steps, low, high, color=colour, alpha=0.15, linewidth=0)
    for axis, title in zip(axes, ("reward", "KL from the start", "reward − 0.2·KL"), strict=True):
        axis.set(title=title, xlabel="batch of 32 rollouts")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(common.ROOT / "docs/images/ppo.png")
    common.table(["last five batches", "reward", "KL", "objective", "by seed"], rows)


if __name__ == "__main__":
    main()
