"""The methods of the SVAMP benchmark. Each is a short function, from a `Study` to a model."""

import functools
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from benchmarks import common
from benchmarks.learn_arithmetic import answers
from recipes import stories, svamp
from recipes.svamp import Row

CHECKER = {"reward_fn": f"{svamp.__file__}:correct"}
ROOM = {"max_new_tokens": 24}
EQUATIONS, STORIES = 256, 8000  # the start of the first track; generated rows in the second
SAMPLES, TEMPERATURE = 8, 1.2  # every method gets so many scored samples of each problem
ROUNDS = 4  # over which `retries` spreads as many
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
        # The tokens in each file and run that a method has asked for.
        self.sampled: dict[str, int] = {}
        self.trained: dict[str, int] = {}

    def file(self, name: str, rows: list[Row], *columns: str) -> Path:
        rows = [{column: row[column] for column in columns or row} for row in rows]
        return common.write_rows(self.work / f"{name}.jsonl", rows)

    def train(
        self, script: str, name: str, seed: int, model: Any, rows: Path, **flags: Any
    ) -> Path:
        flags |= {"model_name_or_path": model, "train_file": rows, "template_name": "none"}
        folder = common.train_once(script, self.work / f"{name}-{seed}", seed=seed, **QUICK | flags)
        self.trained[folder.name] = sum(step["tokens"] for step in common.read_steps(folder))
        if "reward_fn" in flags:  # it has trained on what it sampled
            self.sampled[folder.name] = self.trained[folder.name]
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

    @property
    def start(self) -> Path:
        """SFT, with its defaults, on the only equations that the first track may see."""
        rows = self.file("equations", self.problems[:EQUATIONS], "prompt", "completion")
        return self.train("train_sft", "start", 0, self.model, rows, micro_batch_tokens=4096)

    def draw(self, name: str, problems: list[Row], count: int, seed: int) -> list[list[Row]]:
        """So many of the start's scored samples, for each of these problems."""
        prompts = self.file(f"{name}-problems", problems, "prompt", "result")
        flags = {"num_samples": count, "temperature": TEMPERATURE, "sampling_batch_size": 128}
        rows = self.sample(self.start, name, prompts, seed=seed, **flags)
        ids = AutoTokenizer.from_pretrained(self.start)([row["completion"] for row in rows])
        self.sampled[name] = sum(map(len, ids["input_ids"])) + sum(row["ended"] for row in rows)
        return [rows[i : i + count] for i in range(0, len(rows), count)]

    def log(self, seed: int) -> list[list[Row]]:
        """The samples that the offline methods share."""
        return self.draw(f"log-{seed}", self.problems[EQUATIONS:], SAMPLES, seed)

    def cost(self, method: str, seed: int) -> tuple[int, int]:
        """The tokens that were sampled to make its model, and those that a loss covered."""
        self.sampled.clear()
        self.trained.clear()
        if method != "rule":
            METHODS[method](self, seed)
        return sum(self.sampled.values()), sum(self.trained.values())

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


def retries(study: Study, seed: int) -> Trained:
    """Rejection sampling in rounds, each of which spends its samples on what is still unsolved.

    An answer that was found late has more copies, as it has more to teach.
    """
    rows, unsolved = study.problems[:EQUATIONS], study.problems[EQUATIONS:]
    budget = SAMPLES * len(unsolved)
    for i in range(ROUNDS):
        if not unsolved:
            break
        count = budget // (ROUNDS - i) // len(unsolved)
        groups = study.draw(f"round-{i}-{seed}", unsolved, count, seed * ROUNDS + i)
        budget -= count * len(unsolved)
        found = [(x, commonest(g, reward=1)) for x, g in zip(unsolved, groups, strict=True)]
        rows += (i + 1) * [x | {"completion": right} for x, right in found if right]
        unsolved = [x for x, right in found if not right]
    file = study.file(f"found-{seed}", rows, "prompt", "completion")
    return study.train("train_sft", "retries", seed, study.start, file, **OFFLINE), {}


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
    folder = study.train("train_ilql", "ilql", seed, study.start, file, num_train_epochs=1)
    return folder, {"decode_beta": 15}  # the default strength seldom overturns so sure a model


def online(script: str, study: Study, seed: int) -> Trained:
    name = script.partition("train_")[2]
    file = study.file("results", study.problems[EQUATIONS:], "prompt", "result")
    return study.train(script, name, seed, study.start, file, **ONLINE), {}


def all_equations(study: Study, seed: int) -> Trained:
    """The first track's rival: rejection sampling, had it found every problem's own equation."""
    file = study.file("all-equations", study.problems, "prompt", "completion")
    return study.train("train_sft", "equations", seed, study.start, file, **OFFLINE), {}


def open_track(study: Study, seed: int) -> Trained:
    rows = study.problems + [svamp.solved(*x) for x in stories.problems(STORIES, seed)]
    file = study.file(f"with-stories-{seed}", rows, "prompt", "completion")
    flags = OFFLINE | {"learning_rate": 1.5e-3, "warmup_steps": 10}
    return study.train("train_sft", "open", seed, study.model, file, **flags), {}


METHODS: dict[str, Callable[[Study, int], Trained]] = {
    "start": start,
    "rejection": rejection,
    "retries": retries,
    "ORPO": functools.partial(on_pairs, "train_orpo"),
    "DPO": functools.partial(on_pairs, "examples.train_dpo"),
    "best-of-n": best_of_n,
    "ILQL": ilql,
    "PPO": functools.partial(online, "train_ppo"),
    "GRPO": functools.partial(online, "examples.train_grpo"),
    "equations": all_equations,
    "open": open_track,
}
