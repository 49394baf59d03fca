"""From human feedback to a reward model to a better policy, on Upworthy's headline tests.

    python -m benchmarks.headlines [--data FILE] [--seeds 0 1 2] [--only ppo grpo]

Finished models and measurements are kept under --work, so a second call only adds what is missing.
The tables and the picture show all that is there. docs/headlines.md explains them.
"""

import argparse
import json
import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import common
from benchmarks import headline_ranking as rank
from benchmarks.headline_ranking import Row
from benchmarks.headline_writing import gains, writing
from recipes import headlines as recipe

JUDGE = "distilbert/distilbert-base-uncased"
STORIES = 200  # to write a headline for. Each seed draws its own.
# Each method's script, rows and flags. The flags of the first five only shorten the run.
POLICIES: dict[str, tuple[str, str, dict[str, Any]]] = {
    "ppo": ("train_ppo", "stories", {"max_steps": 30}),
    "grpo": ("examples.train_grpo", "stories", {"max_steps": 20}),
    "orpo": ("train_orpo", "pairs", {"max_steps": 120}),
    "dpo": ("examples.train_dpo", "pairs", {"max_steps": 120}),
    "ilql": ("train_ilql", "rated", {"num_train_epochs": 1}),
    "ilql_backbone": ("train_ilql", "rated", {"max_steps": 125, "freeze_model": False}),
    "ppo_no_kl": ("train_ppo", "stories", {"max_steps": 15, "init_kl_coef": 0}),
}
BEST_OF = {"sft": 1, "best_of_4": 4}
STEERED = {"ilql_stronger": 2.75}  # the β that gives a KL near 2 on the tuning split
BASELINES = ["longer", "linear", "ab_test", "judge"]
RANKERS = [*BASELINES, "reward", "orpo", "dpo", "ilql", "ilql_backbone"]
METHODS = list(dict.fromkeys([*RANKERS, *BEST_OF, *POLICIES, *STEERED]))


@dataclass
class Study:
    folder: Path
    split: str
    seed: int

    def rows(self, kind: str, split: str = "") -> list[Row]:
        return common.read_log(self.folder / "data", f"{kind}-{split or self.split}")

    def train(self, name: str, script: str, kind: str, **flags: Any) -> Path:
        flags |= {
            "train_file": self.folder / f"data/{kind}-train.jsonl",
            "validation_file": self.folder / f"data/{kind}-tune.jsonl",
            "max_eval_samples": 16,  # the measurements come later
        }
        return common.train_once(script, self.folder / name, **flags)

    def model(self, method: str) -> Path:
        """The SFT model and the judge are trained once, and the others once for each seed."""
        if method in STEERED:
            return self.model("ilql")
        name, headline_only = f"{method}-{self.seed}", {"reward_input": "completion"}
        if method == "judge":
            return self.train(
                method, "train_reward", "pairs", model_name_or_path=JUDGE, **headline_only
            )
        flags: dict[str, Any] = {"model_name_or_path": common.DISTILGPT2}
        if method in BEST_OF:
            return self.train("sft", "train_sft", "stories", num_train_epochs=1, **flags)
        flags["seed"] = self.seed
        if method == "reward":
            flags["model_name_or_path"] = common.SMOL
            return self.train(name, "train_reward", "pairs", **flags | headline_only)
        script, kind, own = POLICIES[method]
        flags["model_name_or_path"] = self.model("sft")
        if kind == "stories":
            flags["reward_model_name_or_path"] = self.model("reward")
        return self.train(name, script, kind, **flags | own)

    def ranking(self, method: str) -> Row:
        rated = self.rows("rated")
        texts = [row["completion"] for row in rated]
        if method == "ab_test":
            return rank.ab_test(rated)
        if method == "longer":
            scores = [float(len(text)) for text in texts]
        elif method == "linear":
            scores = rank.linear_scores(self.rows("pairs", "train"), texts)
        elif method in POLICIES:
            scores = rank.policy_scores(method, self.model(method), self.model("sft"), rated)
        else:
            scores = rank.classifier_scores(self.model(method), texts)
        return rank.ranking(scores, rated, self.rows("pairs"))

    def writing(self, method: str) -> Row:
        stories = self.rows("stories")
        stories = random.Random(self.seed).sample(stories, min(STORIES, len(stories)))
        file = common.write_rows(self.folder / f"prompts-{self.split}-{self.seed}.jsonl", stories)
        policy, start, reward, judge = map(self.model, (method, "sft", "reward", "judge"))
        flags: dict[str, Any] = {"seed": self.seed}
        if BEST_OF.get(method, 1) > 1:
            flags |= {"best_of": BEST_OF[method], "reward_model_name_or_path": str(reward)}
        if method in STEERED:
            flags["decode_beta"] = STEERED[method]
        return writing(policy, start, reward, judge, file, **flags)

    def keep(self, measure: Callable[[str], Row], method: str) -> None:
        path = self.folder / self.split / f"{measure.__name__}-{method}-{self.seed}.json"
        if not path.exists():
            common.write_rows(path, [measure(method)])

    def measure(self, method: str) -> None:
        if method in RANKERS and (self.seed == 0 or method not in BASELINES):
            self.keep(self.ranking, method)
        if method in [*BEST_OF, *POLICIES, *STEERED]:
            self.keep(self.writing, "sft")
            self.keep(self.writing, method)


def kept(folder: Path, measure: str, method: str) -> dict[str, Row]:
    """By seed."""
    paths = sorted(folder.glob(f"{measure}-{method}-*.json"))
    return {path.stem.rpartition("-")[2]: json.loads(path.read_bytes()) for path in paths}


def by_seed(values: list[float], form: str) -> str:
    each = f" ({', '.join(format(x, form) for x in values)})" if len(values) > 1 else ""
    return format(statistics.fmean(values), form) + each if values else ""


def ranking_table(folder: Path) -> None:
    common.table(["ranked by", "accuracy", "loss", "extra clicks", "its standard error"], [])
    forms = {"accuracy": ".1%", "loss": ".3f", "clicks": "+.1%", "error": ".1%"}
    for method in RANKERS:
        if results := kept(folder, "ranking", method).values():
            columns = ([x[name] for x in results if name in x] for name in forms)
            common.row([method, *map(by_seed, columns, forms.values())])


def writing_points(folder: Path) -> dict[str, list[Row]]:
    """For each method and seed: its measures, and its gains over the SFT model."""
    starts, points = kept(folder, "writing", "sft"), dict[str, list[Row]]()
    for method in [*BEST_OF, *POLICIES, *STEERED]:
        for seed, result in kept(folder, "writing", method).items():
            start = starts[seed]
            judged = gains(result, start, "verdicts")
            result["reward"] = statistics.fmean(gains(result, start, "rewards"))
            result |= {"judge": statistics.fmean(judged), "error": rank.standard_error(judged)}
            result["variety kept"] = result["variety"] / start["variety"]
            result["topic change"] = result["on topic"] - start["on topic"]
            points.setdefault(method, []).append(result)
    return points


def writing_table(points: dict[str, list[Row]]) -> None:
    forms = {"reward": "+.2f", "judge": "+.2f", "error": ".2f", "kl": ".1f", "ended": ".0%"}
    forms |= {"variety": ".2f", "variety kept": ".0%", "on topic": ".2f", "topic change": "+.3f"}
    common.table(["policy", *forms], [])
    for method, results in points.items():
        columns = ([x[name] for x in results] for name in forms)
        common.row([method, *map(by_seed, columns, forms.values())])
    for method, results in points.items():
        print(f"\n{method}", *results[0]["texts"][:5], sep="\n   ")


def draw(points: dict[str, list[Row]], path: Path) -> None:
    figure, axes = common.figure(3)
    panels = {
        "reward": "gain under the reward model, in σ",
        "judge": "gain under the judge, in σ",
        "variety kept": "variety, as a fraction of SFT's",
    }
    for axis, (name, title) in zip(axes, panels.items(), strict=True):
        for (method, results), marker in zip(points.items(), "*sooDD^vx^", strict=False):
            kls, values = ([x[key] for x in results] for key in ("kl", name))
            axis.scatter(kls, values, label=method, marker=marker)
        axis.set_xscale("symlog", linthresh=1)
        axis.set(title=title, xlabel="KL from the SFT model, nats per headline")
        axis.xaxis.set_major_formatter("{x:g}")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path)


def options() -> argparse.ArgumentParser:
    parser = common.options(__doc__)
    parser.add_argument("--data", type=Path, help="a local copy. Default: download the CSV")
    parser.add_argument("--split", choices=["tune", "test"], default="test")
    parser.add_argument("--seeds", type=int, nargs="*", default=[0])
    parser.add_argument("--only", nargs="+", choices=METHODS, default=METHODS)
    return parser


def main() -> None:
    args = options().parse_args()
    folder = args.work / "headlines"
    if not (folder / "data/stories-test.jsonl").exists():
        recipe.prepare(args.data, folder / "data")
    for seed in args.seeds:
        for method in args.only:
            Study(folder, args.split, seed).measure(method)
    ranking_table(folder / args.split)
    if points := writing_points(folder / args.split):
        writing_table(points)
        draw(points, folder / f"{args.split}.png")


if __name__ == "__main__":
    main()
