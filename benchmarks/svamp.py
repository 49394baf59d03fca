"""SmolLM2-135M-Instruct on SVAMP, in the two tracks of docs/svamp.md."""

import functools
import random
import statistics
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from benchmarks import common
from benchmarks.learn_arithmetic import answers
from recipes import stories, svamp
from recipes.svamp import Row
from rlhf import UserError

CHECKER = {"reward_fn": f"{svamp.__file__}:correct"}
ROOM = {"max_new_tokens": 24}
EQUATIONS, STORIES = 256, 4000  # the start of the first track; generated rows in the second
SAMPLES, TEMPERATURE = 8, 1.2  # every method gets so many scored samples of each problem
# On a CPU, a small micro-batch stays in the cache. The tuning fifth replaces a hold-out.
QUICK = {"micro_batch_tokens": 320, "validation_split_percentage": 0}
LORA = {"use_peft": True, "target_modules": "q_proj,k_proj,v_proj,o_proj,down_proj"}
OFFLINE = LORA | {"batch_size": 16, "num_train_epochs": 1}
ONLINE = LORA | CHECKER | ROOM | {"batch_size": 16, "num_train_epochs": 1, "group_size": SAMPLES}
ONLINE |= {"temperature": TEMPERATURE, "sampling_batch_size": 128}


@dataclass
class Study:
    problems: list[Row]  # to train on
    tests: list[Row]
    work: Path
    model: Any = common.CHAT_MODEL

    def __post_init__(self) -> None:
        random.Random(0).shuffle(self.problems)
        others = list(self.tests)
        del others[svamp.TUNING]
        self.parts = {"tuning": self.tests[svamp.TUNING], "others": others}

    def file(self, name: str, rows: list[Row], *columns: str) -> Path:
        rows = [{column: row[column] for column in columns or row} for row in rows]
        return common.write_rows(self.work / f"{name}.jsonl", rows)

    def train(
        self, script: str, name: str, seed: int, model: Any, rows: Path, **flags: Any
    ) -> Path:
        """A run that has finished is kept, as each takes minutes."""
        if not ((folder := self.work / f"{name}-{seed}") / "README.md").exists():
            flags |= {} if script == "train_reward" else {"num_eval_prompts": 0}
            flags |= {"model_name_or_path": model, "train_file": rows, "template_name": "none"}
            common.train(script, folder, seed=seed, **QUICK | flags)
        return folder

    def sample(self, model: Path, name: str, prompts: Path, **flags: Any) -> list[Row]:
        output = self.work / f"{name}.jsonl"
        return answers(model, prompts, output, **CHECKER | ROOM | flags)

    def test(self, method: str, seed: int, part: str) -> list[bool]:
        """Whether each problem of a part is answered rightly."""
        problems = self.parts[part]
        if method == "rule":
            said = [svamp.without_a_model(row["prompt"]) for row in problems]
        else:
            model, flags = METHODS[method](self, seed)
            prompts, name = self.file(part, problems), f"{method}-{seed}-{part}"
            rows = self.sample(model, name, prompts, **{"temperature": 0} | flags)
            said = [row["completion"] for row in rows]
        return [svamp.gives(x, row["result"]) for x, row in zip(said, problems, strict=True)]

    @functools.cached_property
    def start(self) -> Path:
        """SFT, with its defaults, on the only equations that the first track may see."""
        rows = self.file("equations", self.problems[:EQUATIONS], "prompt", "completion")
        return self.train("train_sft", "start", 0, self.model, rows, micro_batch_tokens=4096)

    @functools.cached_property
    def with_results(self) -> Path:
        return self.file("results", self.problems[EQUATIONS:], "prompt", "result")

    def log(self, seed: int) -> list[list[Row]]:
        """The start's scored samples of each problem, on which all the offline methods train."""
        flags = {"num_samples": SAMPLES, "temperature": TEMPERATURE, "sampling_batch_size": 128}
        rows = self.sample(self.start, f"log-{seed}", self.with_results, seed=seed, **flags)
        return [rows[i : i + SAMPLES] for i in range(0, len(rows), SAMPLES)]

    def pairs(self, seed: int) -> Path:
        rows = [
            {"prompt": group[0]["prompt"], "chosen": right, "rejected": wrong}
            for group in self.log(seed)
            if (right := commonest(group, reward=1)) and (wrong := commonest(group, reward=0))
        ]
        return self.file(f"pairs-{seed}", rows)


def commonest(group: list[Row], reward: int) -> str:
    """The most frequent of the finished answers with this reward, or nothing."""
    said = Counter(x["completion"] for x in group if x["reward"] == reward and x["ended"])
    return max(said, key=lambda text: (said[text], -len(text)), default="")


Trained = tuple[Path, dict[str, Any]]  # a model, and the flags with which it answers


def start(study: Study, seed: int) -> Trained:
    return study.start, {}


def rejection(study: Study, seed: int) -> Trained:
    rows = study.problems[:EQUATIONS] + [
        {"prompt": group[0]["prompt"], "completion": right}
        for group in study.log(seed)
        if (right := commonest(group, reward=1))
    ]
    file = study.file(f"successes-{seed}", rows, "prompt", "completion")
    return study.train("train_sft", "rejection", seed, study.start, file, **OFFLINE), {}


def on_pairs(script: str, study: Study, seed: int) -> Trained:
    name = script.partition("train_")[2]
    return study.train(script, name, seed, study.start, study.pairs(seed), **OFFLINE), {}


def best_of_n(study: Study, seed: int) -> Trained:
    """The reward model chooses. The checker, which knows the result, has no weight."""
    judge, _ = on_pairs("train_reward", study, seed)
    flags = {"reward_model_name_or_path": judge, "reward_weights": "correct=0"}
    return study.start, flags | {"best_of": SAMPLES, "temperature": TEMPERATURE}


def ilql(study: Study, seed: int) -> Trained:
    """Equal samples of a problem are one row, and an unfinished one is none."""
    rows = {(x["prompt"], x["completion"]): x for g in study.log(seed) for x in g if x["ended"]}
    file = study.file(f"rewarded-{seed}", list(rows.values()), "prompt", "completion", "reward")
    return study.train("train_ilql", "ilql", seed, study.start, file, num_train_epochs=1), {}


def online(script: str, study: Study, seed: int) -> Trained:
    name = script.partition("train_")[2]
    return study.train(script, name, seed, study.start, study.with_results, **ONLINE), {}


def open_track(study: Study, seed: int) -> Trained:
    rows = study.problems + [
        {"prompt": problem + svamp.CUE, "completion": f" {calculation}"}
        for problem, calculation in stories.problems(STORIES, seed)
    ]
    file = study.file(f"with-stories-{seed}", rows, "prompt", "completion")
    flags = OFFLINE | {"learning_rate": 1.5e-3, "warmup_steps": 10}
    return study.train("train_sft", "open", seed, study.model, file, **flags), {}


METHODS: dict[str, Callable[[Study, int], Trained]] = {
    "start": start,
    "rejection": rejection,
    "ORPO": functools.partial(on_pairs, "train_orpo"),
    "DPO": functools.partial(on_pairs, "examples.train_dpo"),
    "best-of-n": best_of_n,
    "ILQL": ilql,
    "PPO": functools.partial(online, "train_ppo"),
    "GRPO": functools.partial(online, "examples.train_grpo"),
    "open": open_track,
}


def percent(by_problem: list[float]) -> str:
    error = statistics.stdev(by_problem) / len(by_problem) ** 0.5
    return f"{100 * statistics.fmean(by_problem):.1f} ± {100 * error:.1f}"


def report(study: Study, method: str, seeds: list[int], parts: list[str]) -> list[str]:
    """For each part and then for all, the mean over the seeds; and each seed's own."""
    seeds = [0] if method in ("rule", "start") else seeds
    right = {part: [study.test(method, seed, part) for seed in seeds] for part in parts}
    means = [list(map(statistics.fmean, zip(*runs, strict=True))) for runs in right.values()]
    by_seed = [list(chain(*run)) for run in zip(*right.values(), strict=True)]
    each = ", ".join(f"{100 * statistics.fmean(run):.1f}" for run in by_seed)
    return [method, *map(percent, [*means, list(chain(*means))]), each]


def main() -> None:
    parser, methods = common.options(__doc__), ["rule", *METHODS]
    parser.add_argument("--data", type=Path, help="a folder with both files; else they download")
    parser.add_argument("--only", nargs="+", choices=methods, default=methods)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--tuning", action="store_true", help="test only on the tuning fifth")
    args = parser.parse_args()
    try:
        data = args.data or svamp.download(args.work / "svamp/data")
        problems, left_out = svamp.training_problems(data)
        study = Study(problems, svamp.svamp_problems(data), args.work.resolve() / "svamp")
    except UserError as error:
        sys.exit(f"error: {error}")
    reasons = "; ".join(f"{count}, as {why}" for why, count in left_out.items())
    print(f"{len(problems)} training problems. Left out: {reasons}.\n")
    parts = ["tuning"] if args.tuning else ["tuning", "others"]
    common.table(["% right", *parts, "all of these", "by seed"], [])
    for method in args.only:
        common.row(report(study, method, args.seeds, parts))


if __name__ == "__main__":
    main()
