"""A chat model on arithmetic word problems: untouched, and after PPO, GRPO or SFT."""

import statistics
import sys
import tomllib
from pathlib import Path
from typing import Any

from benchmarks import common
from recipes import arithmetic
from rlhf.run.metrics import pass_at_k

RECIPES = common.ROOT / "recipes"
TASK = RECIPES / "arithmetic.py"
GRPO = tomllib.loads((RECIPES / "grpo_arithmetic.toml").read_text(encoding="utf-8"))
START, ROOM = GRPO["model_name_or_path"], 128  # tokens in which to finish an answer
SAMPLED_PROBLEMS, SAMPLES = 40, 16  # for pass@k
SCRIPTS = {"GRPO": "examples.train_grpo", "PPO": "train_ppo"}


def answers(model: Any, prompts: Any, output: Path, **flags: Any) -> list[dict[str, Any]]:
    """The rows that `sample.py` writes. They are kept, as they take minutes."""
    if not output.exists():
        (partial := output.with_suffix(".partial")).unlink(missing_ok=True)
        flags = {"max_new_tokens": ROOM, "num_samples": 1, "sampling_batch_size": 64} | flags
        flags |= {"model_name_or_path": model, "prompts_file": prompts, "output_file": partial}
        flags["reward_fn"] = f"{TASK}:correct"
        common.execute([sys.executable, "-m", "sample", *common.words(**flags)])
        partial.rename(output)
    return common.read_log(output.parent, output.stem)


def measure(model: Any, name: str, work: Path, sampled: bool) -> dict[str, float]:
    result = {}
    for part in ("held_out", "reworded"):
        rows = answers(model, f"{TASK}:{part}", work / f"{name}-{part}.jsonl", temperature=0)
        result[part] = statistics.fmean(row["reward"] for row in rows)
    if sampled:
        problems = common.write_rows(work / "few.jsonl", arithmetic.held_out()[:SAMPLED_PROBLEMS])
        rows = answers(model, problems, work / f"{name}-sampled.jsonl", num_samples=SAMPLES)
        starts = range(0, len(rows), SAMPLES)
        right = [sum(row["reward"] == 1 for row in rows[i : i + SAMPLES]) for i in starts]
        for k in (1, SAMPLES):
            result[f"pass@{k}"] = statistics.fmean(pass_at_k(SAMPLES, n, k) for n in right)
    return result


def own_successes(work: Path) -> Path:
    """The right, finished answers among as many samples, of the same length, as RL draws."""
    problems = arithmetic.train()[: GRPO["max_steps"] * GRPO["batch_size"]]
    flags = {"num_samples": GRPO["group_size"], "max_new_tokens": GRPO["max_new_tokens"]}
    prompts = common.write_rows(work / "problems.jsonl", problems)
    rows = answers(START, prompts, work / "own-answers.jsonl", **flags)
    kept = [
        {"prompt": row["columns"]["prompt"], "completion": row["completion"]}
        for row in rows
        if row["reward"] and row["ended"]
    ]
    return common.write_rows(work / "own-successes.jsonl", kept)


def train(method: str, seed: int, work: Path) -> Path:
    folder = work / f"{method}-{seed}"
    flags: dict[str, Any] = {"seed": seed, "num_eval_prompts": 0}
    if (folder / "adapter_config.json").exists():
        return folder
    if method in SCRIPTS:
        config = RECIPES / f"{method.lower()}_arithmetic.toml"
        common.train(SCRIPTS[method], folder, config=config, **flags)
        return folder
    names = ("model_name_or_path", "use_peft", "lora_rank", "learning_rate", "lr_scheduler_type")
    flags |= {name: GRPO[name] for name in names} | {"train_file": own_successes(work)}
    flags |= {"batch_size": 8, "num_train_epochs": 3, "validation_split_percentage": 0}
    common.train("train_sft", folder, **flags)
    return folder


def main() -> None:
    parser, methods = common.options(__doc__), ["untouched", "SFT", *SCRIPTS]
    parser.add_argument("--only", nargs="+", choices=methods, default=methods)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    work, columns = args.work / "arithmetic", ["held_out", "reworded", "pass@1", f"pass@{SAMPLES}"]
    work.mkdir(parents=True, exist_ok=True)
    common.table(["", *columns], [])
    for method in args.only:
        for seed in [0] if method == "untouched" else args.seeds:
            model = START if method == "untouched" else train(method, seed, work)
            result = measure(model, f"{method}-{seed}", work, sampled=seed == 0)
            cells = [f"{result[name]:.3f}" if name in result else "" for name in columns]
            common.row([f"{method}, seed {seed}", *cells])


if __name__ == "__main__":
    main()
