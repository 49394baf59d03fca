"""A chat model on arithmetic word problems: untouched, and after PPO, GRPO or SFT."""

import argparse
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import common
from examples import train_grpo
from recipes import arithmetic
from rlhf.flags import parse
from rlhf.run.metrics import pass_at_k

RECIPES = common.ROOT / "recipes"
TASK = RECIPES / "arithmetic.py"
SCRIPTS = {"GRPO": "examples.train_grpo", "PPO": "train_ppo"}
ROOM = 128  # tokens in which to finish an answer
SFT_ROOM = 64  # more than RL gets, or the untouched model would finish almost nothing to imitate
SAMPLED_PROBLEMS, SAMPLES = 40, 16  # for pass@k


def answers(model: Any, prompts: Any, output: Path, **flags: Any) -> list[dict[str, Any]]:
    """The rows that `sample.py` writes. They are kept, as they take minutes."""
    if not output.exists():
        (partial := output.with_suffix(".partial")).unlink(missing_ok=True)
        flags = {"max_new_tokens": ROOM, "num_samples": 1, "sampling_batch_size": 64} | flags
        flags |= {"model_name_or_path": model, "prompts_file": prompts, "output_file": partial}
        flags.setdefault("reward_fn", f"{TASK}:correct")
        common.execute([sys.executable, "-m", "sample", *common.words(**flags)])
        partial.rename(output)
    return common.read_log(output.parent, output.stem)


@dataclass
class Study:
    work: Path

    def __post_init__(self) -> None:
        self.grpo = vars(parse(train_grpo.Args, ["--config", str(self.recipe("GRPO"))]))
        self.start = self.grpo["model_name_or_path"]
        self.work.mkdir(parents=True, exist_ok=True)

    def recipe(self, method: str) -> Path:
        return RECIPES / f"{method.lower()}_word_problems.toml"

    def first(self, count: int, part: str) -> Path:
        rows = getattr(arithmetic, f"small_{part}")()[:count]
        return common.write_rows(self.work / f"first-{part}.jsonl", rows)

    def measure(self, model: Any, name: str, sampled: bool) -> list[float]:
        result = []
        for part in ("held_out", "reworded"):
            output = self.work / f"{name}-{part}.jsonl"
            rows = answers(model, f"{TASK}:small_{part}", output, temperature=0)
            result.append(statistics.fmean(row["reward"] for row in rows))
        if sampled:
            flags = {"num_samples": SAMPLES, "temperature": self.grpo["temperature"]}
            problems = self.first(SAMPLED_PROBLEMS, "held_out")
            rows = answers(model, problems, self.work / f"{name}-sampled.jsonl", **flags)
            starts = range(0, len(rows), SAMPLES)
            right = [sum(row["reward"] == 1 for row in rows[i : i + SAMPLES]) for i in starts]
            for k in (1, SAMPLES):
                result.append(statistics.fmean(pass_at_k(SAMPLES, n, k) for n in right))
        return result

    def own_successes(self) -> Path:
        """The right, finished answers among as many samples as GRPO draws."""
        prompts = self.first(self.grpo["max_steps"] * self.grpo["batch_size"], "train")
        flags = {"num_samples": self.grpo["group_size"], "max_new_tokens": SFT_ROOM}
        flags["temperature"] = self.grpo["temperature"]
        kept = [
            {"prompt": row["columns"]["prompt"], "completion": row["completion"]}
            for row in answers(self.start, prompts, self.work / "own-answers.jsonl", **flags)
            if row["reward"] and row["ended"]
        ]
        return common.write_rows(self.work / "own-successes.jsonl", kept)

    def train(self, method: str, seed: int) -> Path:
        folder = self.work / f"{method}-{seed}"
        if method in SCRIPTS:
            return common.train_once(SCRIPTS[method], folder, seed=seed, config=self.recipe(method))
        names = "model_name_or_path use_peft lora_rank lr_scheduler_type".split()
        flags = {name: self.grpo[name] for name in names} | {"train_file": self.own_successes()}
        flags |= {"batch_size": 8, "num_train_epochs": 2, "validation_split_percentage": 0}
        return common.train_once("train_sft", folder, seed=seed, **flags)


def options() -> argparse.ArgumentParser:
    parser, methods = common.options(__doc__), ["untouched", "SFT", *SCRIPTS]
    parser.add_argument("--only", nargs="+", choices=methods, default=methods)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    return parser


def main() -> None:
    args = options().parse_args()
    study = Study(args.work / "word_problems")
    common.table(["", "held out", "reworded", "pass@1", f"pass@{SAMPLES}"], [])
    for method in args.only:
        for seed in [0] if method == "untouched" else args.seeds:
            model = study.start if method == "untouched" else study.train(method, seed)
            result = study.measure(model, f"{method}-{seed}", sampled=seed == 0)
            common.row([f"{method}, seed {seed}", *(f"{x:.3f}" for x in result)])


if __name__ == "__main__":
    main()
