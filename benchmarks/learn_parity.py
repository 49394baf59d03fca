"""SFT, ORPO and the DPO example beside TRL 1.20, on the same batches in the same order."""

from benchmarks import common
from benchmarks.jobs import offline_job


def main() -> None:
    parser = common.options(__doc__, "alpaca", "hh")
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()
    figure, axes = common.figure(3)
    rows = []
    for name, axis in zip(("sft", "orpo", "dpo"), axes, strict=True):
        # In fp32, so that rounding cannot hide a difference; on short rows, as that is slow.
        job = offline_job(
            name, args.alpaca if name == "sft" else args.hh, args.work, args.steps, "float32", 400
        )
        folders = [args.work / f"parity-{name}-{side}" for side in ("ours", "peer")]
        common.train(job.script, folders[0], **job.flags)
        common.execute([*job.peer, folders[1]], common.TUNED)
        logs = [common.read_steps(folder) for folder in folders]
        ours, theirs = ([row["loss"] for row in log] for log in logs)
        steps = range(1, args.steps + 1)
        axis.plot(steps, theirs, color="lightgrey", linewidth=6, label="TRL 1.20")
        axis.plot(steps, ours, "o-", markersize=3, linewidth=1, label="ours")
        axis.set(title=f"{name.upper()} loss", xlabel="step")
        gaps = [common.largest_gap(logs[0], logs[1], key, 0.01) for key in ("loss", "grad_norm")]
        rows.append([name, f"{ours[0]:.4f}", f"{ours[-1]:.4f}", *(f"{gap:.0e}" for gap in gaps)])
    axes[0].legend()
    figure.savefig(common.ROOT / "docs/images/parity.png")
    common.table(["", "first loss", "last loss", "largest gap: loss", "gradient norm"], rows)


if __name__ == "__main__":
    main()
