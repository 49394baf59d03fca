"""Two-digit word problems with a calculator: SFT on sixteen calls, and then GRPO."""

import statistics
from pathlib import Path
from typing import Any

from benchmarks import common
from benchmarks.learn_arithmetic import TASK, answers
from benchmarks.learn_defaults import train_once
from recipes import arithmetic

CALCULATOR = f"{common.ROOT}/examples/train_tool.py:calculator"
RL = {"train_file": f"{TASK}:train", "reward_fn": f"{TASK}:correct"}
RL |= {"max_steps": "20", "max_new_tokens": "16", "batch_size": "4", "learning_rate": "3.8e-4"}


def measure(name: str, model: Path, **flags: Any) -> None:
    """Greedy answers to the held-out problems."""
    flags |= {"temperature": 0, "max_new_tokens": 32}
    output = model / f"held-out-{'with' if 'reply_fn' in flags else 'without'}.jsonl"
    rows = answers(model, f"{TASK}:held_out", output, **flags)
    subtractions = [row for row in rows if row["columns"]["kind"] in ("remainder", "comparison")]
    shares = [statistics.fmean(row["reward"] for row in part) for part in (rows, subtractions)]
    common.row([name, *(f"{share:.3f}" for share in shares)])


def main() -> None:
    parser = common.options(__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    work = args.work / "calculator"
    common.table(["model", "right", "of the subtractions"], [])
    flags = {"model_name_or_path": common.CHAT_MODEL, "train_file": f"{TASK}:with_calculator"}
    sft = train_once("train_sft", work / "sft", **flags, max_steps=6)
    measure("SFT", sft, reply_fn=CALCULATOR)
    for seed in args.seeds:
        folder = work / f"tool-{seed}"
        train_once("examples.train_tool", folder, model_name_or_path=sft, seed=seed, **RL)
        measure(f"then GRPO with the calculator, seed {seed}", folder, reply_fn=CALCULATOR)

    # The baseline has the same sixteen problems and the same RL, and must calculate for itself.
    rows = []
    for row in arithmetic.with_calculator():
        question, *turns = row["messages"]
        answer = {
            "role": "assistant",
            "content": "{} {}. {}".format(*(t["content"] for t in turns)),
        }
        rows.append({"messages": [question, answer]})
    flags["train_file"] = str(common.write_rows(work / "alone.jsonl", rows))
    sft = train_once("train_sft", work / "sft-alone", **flags, max_steps=6)
    longer = RL | {"max_new_tokens": "24", "seed": args.seeds[0], "model_name_or_path": sft}
    alone = train_once("examples.train_grpo", work / "grpo-alone", **longer)
    measure("SFT and GRPO with no calculator", alone)


if __name__ == "__main__":
    main()
