"""What the scripts learn when they are given a model, rows, a reward and a budget, and no more."""

import statistics
import tomllib
from pathlib import Path
from typing import Any

import train_ilql
from benchmarks import common, queues
from benchmarks.common import CHAT_MODEL, train_once
from benchmarks.learn_arithmetic import TASK, answers
from benchmarks.sentiment import ONLINE, SEEDS, TUNED_ILQL, Task
from recipes.arithmetic import small_train

ON_SAMPLES = {"PPO": "train_ppo", "GRPO": "examples.train_grpo"}
QUEUES = queues.__file__
STEERING = train_ilql.Args().decode_beta[-1]
QUICK = {"micro_batch_tokens": 320, "sampling_batch_size": 64}  # on a CPU; they change no result


def share_right(model: Any, prompts: str, checker: str, output: Path, **flags: Any) -> float:
    rows = answers(model, prompts, output, temperature=0, reward_fn=checker, **flags)
    return statistics.fmean(row["reward"] for row in rows)


def sentiment(args: Any, seed: int) -> None:
    task = Task(args.imdb, args.work)
    online = ONLINE | {"max_steps": 30}
    runs: dict[str, tuple[str, dict[str, Any]]] = {"PPO": ("train_ppo", online)}
    runs["GRPO"] = "examples.train_grpo", ONLINE | {"max_steps": 15}  # as many samples as PPO
    for name, (script, flags) in list(runs.items()):
        runs[f"{name}-fixed-KL"] = script, flags | {"adap_kl_ctrl": False}
    runs["ILQL"] = "train_ilql", {"train_file": task.offline_rows()}
    for factor in (0.01, 100) if seed == SEEDS[0] else ():
        runs[f"PPO × {factor}"] = (
            "train_ppo",
            runs["PPO-fixed-KL"][1] | {"reward_weights": f"model={factor}"},
        )
    for name, (script, flags) in runs.items():
        folder = task.train(
            script, f"default-{name.replace(' × ', '-')}-{seed}", seed=seed, **flags
        )
        result = task.measure(folder, STEERING if name == "ILQL" else None)
        common.row(
            ["sentiment", name, seed, f"reward {result['reward']:.1f}, KL {result['kl']:.1f}"]
        )


def word_problems(args: Any, seed: int) -> None:
    def right(model: Path) -> str:
        problems, output = f"{TASK}:small_held_out", model / "held-out.jsonl"
        return f"{share_right(model, problems, f'{TASK}:correct', output):.3f}"

    for name, script in ON_SAMPLES.items():
        path = common.ROOT / f"recipes/{name.lower()}_word_problems.toml"
        recipe = tomllib.loads(path.read_text(encoding="utf-8"))
        flags = {budget: recipe[budget] for budget in ("max_steps", "max_new_tokens")}
        flags |= {"model_name_or_path": CHAT_MODEL, "reward_fn": f"{TASK}:correct", "seed": seed}
        flags |= {"train_file": f"{TASK}:small_train", "validation_file": f"{TASK}:small_held_out"}
        folder = train_once(script, args.work / f"defaults/words-{name}-{seed}", **flags | QUICK)
        common.row(["word problems", name, seed, f"{right(folder)} right"])
    # ILQL goes on from GRPO's result, which is mostly right, with a log of its own answers.
    start, steered = (args.work / f"defaults/words-{name}-{seed}" for name in ("GRPO", "ILQL"))
    rows = common.write_rows(start / "problems.jsonl", small_train()[-200:])
    log = start / "log.jsonl"
    answers(start, rows, log, num_samples=2, max_new_tokens=24, seed=seed)
    train_once("train_ilql", steered, model_name_or_path=start, train_file=log, seed=seed)
    common.row(["word problems", "ILQL", seed, f"right: {right(start)} to {right(steered)}"])


def new_task(args: Any, seed: int) -> None:
    work, checker = args.work / f"defaults/queues-{seed}", f"{QUEUES}:correct"

    def right(model: Any) -> str:
        output = (work.parent if model == CHAT_MODEL else model) / "held-out.jsonl"
        share = share_right(model, f"{QUEUES}:held_out", checker, output, max_new_tokens=12)
        return f"{share:.3f}"

    def train(name: str, script: str, start: Any, rows: Any, pairs: str = "", **flags: Any) -> Path:
        """`pairs` names the script's metric of its accuracy on held-out pairs."""
        flags |= {"model_name_or_path": start, "train_file": rows, "seed": seed}
        flags |= {"validation_file": f"{QUEUES}:held_out_pairs"} if pairs else {}
        folder, results = train_once(script, work / name, **flags), []
        if script != "train_reward":
            results.append(f"right: {right(start)} to {right(folder)}")
        if pairs:
            before, *_, after = common.read_log(folder)
            results.append(f"pairs: {before[f'eval/{pairs}']:.2f} to {after[f'eval/{pairs}']:.2f}")
        common.row(["queues", name, seed, "; ".join(results)])
        return folder

    first, more = f"{QUEUES}:train", f"{QUEUES}:more"
    train("SFT", "train_sft", CHAT_MODEL, first)
    train("ORPO", "train_orpo", CHAT_MODEL, first, "rewards/accuracies")
    train("reward", "train_reward", CHAT_MODEL, first, "accuracy")
    # The others start from one model for all seeds, which has had the rows to be mostly right.
    rows = {"model_name_or_path": CHAT_MODEL, "train_file": f"{QUEUES}:many"}
    good = train_once("train_sft", work.parent / "queues-start", **rows)
    train("DPO", "examples.train_dpo", good, more, "accuracy")
    for name, script in ON_SAMPLES.items():
        train(name, script, good, more, reward_fn=checker, max_steps=15)
    log = work / "log.jsonl"
    answers(good, more, log, reward_fn=checker, num_samples=2, max_new_tokens=12, seed=seed)
    train("ILQL", "train_ilql", good, log)
    train("ILQL-not-dueling", "train_ilql", good, log, **TUNED_ILQL, decode_beta=6)


TASKS = {"sentiment": sentiment, "word_problems": word_problems, "queues": new_task}


def main() -> None:
    parser = common.options(__doc__, "imdb")
    parser.add_argument("--only", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    args = parser.parse_args()
    common.table(["task", "script", "seed", "held out"], [])
    for name in args.only:
        for seed in args.seeds:
            TASKS[name](args, seed)


if __name__ == "__main__":
    main()
