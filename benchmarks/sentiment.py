"""The sentiment task: distilgpt2 continues the first four words of a review, and a classifier's
log-odds of POSITIVE is the reward. Here are its prompts, and the measure of a trained model."""

import functools
import json
import random
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks import common
from rlhf.batch import Example, Sequence
from rlhf.flags.groups import ModelFlags
from rlhf.generate import Completion, Sampling, generate
from rlhf.kl import exact_kl
from rlhf.model import Policy
from rlhf.pretrained import load_ilql_heads, load_policy

BUDGET, HELD_OUT, NEW_TOKENS = 960, 120, 24  # scored samples to learn from; prompts; tokens
SEEDS = (0, 1, 2)
KL_COEF = 0.2  # the objective is reward − KL_COEF·KL
ONLINE = common.JUDGED | {"max_new_tokens": NEW_TOKENS}
TUNED_ILQL: dict[str, Any] = {"dueling": False, "entropy_scaling": False}
TUNED_ILQL |= {"num_train_epochs": 2, "learning_rate": 2e-4}
Result = dict[str, Any]


class Task:
    def __init__(self, imdb: str, work: Path) -> None:
        self.work = work / "sentiment"
        self.tokenizer = AutoTokenizer.from_pretrained(common.DISTILGPT2)
        openings = [" ".join(row["text"].split()[:4]) for row in common.read_rows(imdb)]
        random.Random(0).shuffle(openings)
        self.held_out = openings[:HELD_OUT]
        self.prompts = [prompt for prompt in openings if prompt not in self.held_out]

    def file(self, name: str, rows: list[dict[str, Any]]) -> Path:
        path = self.work / f"{name}.jsonl"
        return path if path.exists() else common.write_rows(path, rows)

    def once(self, name: str, compute: Callable[[], Any]) -> Any:
        """Results are kept, as they take minutes each. Delete the folder to start afresh."""
        path = self.work / f"{name}.json"
        if not path.exists():
            common.write_rows(path, [compute()])
        return json.loads(path.read_text(encoding="utf-8"))

    def train(self, script: str, name: str, **flags: Any) -> Path:
        """Run a script, unless it has finished already. Unless given, its rows are the prompts."""
        prompts = self.file("prompts", [{"prompt": prompt} for prompt in self.prompts])
        shared = {"model_name_or_path": common.DISTILGPT2, "train_file": prompts}
        shared |= {"num_eval_prompts": 0, "validation_split_percentage": 0}
        self.once(f"{name}-done", lambda: common.train(script, self.work / name, **shared | flags))
        return self.work / name

    def offline_rows(self) -> Path:
        """What ILQL learns from: two scored samples of each prompt, by the starting model."""

        def compute() -> list[dict[str, Any]]:
            prompts = [prompt for prompt in self.prompts[: BUDGET // 2] for _ in range(2)]
            rows = zip(prompts, *self.sample(self.start, prompts, seed=0), strict=True)
            return [{"prompt": p, "completion": sample.text, "reward": r} for p, sample, r in rows]

        return self.file("rewarded", self.once("scored", compute))

    @functools.cached_property
    def start(self) -> Policy:
        return load_policy(ModelFlags(model_name_or_path=common.DISTILGPT2), self.tokenizer)

    @functools.cached_property
    def judge(self) -> tuple[Any, Any]:
        model = AutoModelForSequenceClassification.from_pretrained(common.JUDGE)
        return AutoTokenizer.from_pretrained(common.JUDGE), model

    @torch.no_grad()
    def sample(
        self, policy: Policy, prompts: list[str], seed: int, steer: Any = None
    ) -> tuple[list[Completion], list[float]]:
        """A completion of each prompt, and its reward."""
        ids, seeds = self.tokenizer(prompts)["input_ids"], [[seed, i] for i in range(len(prompts))]
        sampling = Sampling(NEW_TOKENS, [self.tokenizer.eos_token_id])
        samples = generate(policy, self.tokenizer, ids, seeds, sampling, steer, None, HELD_OUT)
        texts = [prompt + sample.text for prompt, sample in zip(prompts, samples, strict=True)]
        (tokenizer, judge), rewards = self.judge, []
        for i in range(0, len(texts), 32):
            logits = judge(**tokenizer(texts[i : i + 32], padding=True, return_tensors="pt")).logits
            rewards += (logits[:, 1] - logits[:, 0]).tolist()
        return samples, rewards

    def measure(self, folder: Path, decode_beta: float | None = None, n: int = 1) -> Result:
        """A saved model's reward and its KL from the start: n samples of each held-out prompt."""
        prompts = self.held_out * n

        @torch.no_grad()
        def compute() -> dict[str, Any]:
            args = ModelFlags(model_name_or_path=str(folder))
            policy, steer = load_policy(args, self.tokenizer), None
            if decode_beta is not None and (heads := load_ilql_heads(policy, args, required=True)):
                steer = functools.partial(heads.steer, beta=decode_beta)
            samples, rewards = self.sample(policy, prompts, 1000 + seed_of(folder), steer)
            policy.heads, kl = None, 0.0
            pairs = zip(self.tokenizer(prompts)["input_ids"], samples, strict=True)
            examples = [Example([Sequence.join(ids, sample.ids)]) for ids, sample in pairs]
            for i in range(0, len(prompts), 12):
                batch = policy.collate(examples[i : i + 12])
                new, start = policy(batch, logits=True), self.start(batch, logits=True)
                with policy.autocast():
                    logits = steer(new.logits, new.hidden) if steer else new.logits
                kl += exact_kl(logits, start.logits).sum().item() / len(prompts)
            return summary(rewards, kl) | {"samples": [sample.text for sample in samples]}

        return self.once(f"{folder.name}-measured-{decode_beta}-{n}", compute)


def seed_of(folder: Path) -> int:
    return json.loads((folder / "args.json").read_text(encoding="utf-8"))["seed"]


def summary(rewards: list[float], kl: float) -> Result:
    stderr = statistics.stdev(rewards) / len(rewards) ** 0.5
    return {"reward": statistics.fmean(rewards), "stderr": stderr, "kl": kl}


def mean(results: list[Result], name: str) -> float:
    return statistics.fmean(result[name] for result in results)


def each(results: list[Result], name: str, digits: int = 1) -> str:
    return ", ".join(f"{result[name]:.{digits}f}" for result in results)
