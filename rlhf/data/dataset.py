"""The data of one run: served in batches."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from rlhf.batch import Example
from rlhf.data import sources
from rlhf.data.columns import Columns
from rlhf.data.comparisons import merged
from rlhf.data.layouts import Skip
from rlhf.data.prompts import prompts_in
from rlhf.data.store import Store, digest
from rlhf.data.tokens import Encoder, Prompt
from rlhf.flags.groups import MIN_EVAL_SAMPLES, GenerativeFlags, TrainingFlags
from rlhf.messages import notice, say
from rlhf.pretrained.loaded import LoadedTokenizer

Kind = Literal["answers", "pairs", "rewarded", "prompts", "reward_pairs"]
FEW_PROMPTS = 16


@functools.lru_cache(maxsize=8)
def shuffled(n: int, *seed: int) -> np.ndarray:
    return np.random.RandomState(seed).permutation(n)  # numpy keeps this stream fixed


def example_at(store: Store, groups: dict[int, list[int]], index: int) -> Example:
    return merged([store[i].example for i in groups[index]]) if groups else store[index].example


def reads_columns(args: TrainingFlags) -> bool:
    return isinstance(args, GenerativeFlags) and bool(args.reward_fn or args.reply_fn)


@dataclass
class Data:
    args: TrainingFlags
    kind: Kind
    encoder: Encoder
    usage: dict[str, Any]  # how the data was put to the model, which is how to prompt the result
    train_store: Store
    train: np.ndarray  # indices into the store
    eval_store: Store
    eval: np.ndarray
    files: list[Path]  # that the rows were read from
    loaded_tokenizer: LoadedTokenizer
    version: int  # of the rules that read and split the rows
    groups_of: Callable[[Store, np.ndarray], dict[int, list[int]]]
    eval_prompts: list[Prompt] = dataclasses.field(default_factory=list)
    # If pairs are grouped, `train` and `eval` hold each group's first, and these its members.
    train_groups: dict[int, list[int]] = dataclasses.field(default_factory=dict)
    eval_groups: dict[int, list[int]] = dataclasses.field(default_factory=dict)

    @property
    def tokenizer(self) -> Any:
        return self.encoder.typed.tokenizer

    @property
    def reward_input(self) -> str:
        return self.usage["reward_input"]

    @property
    def is_chat(self) -> bool:
        return self.usage["chat"]

    @property
    def answers_end(self) -> bool:
        """Whether the model was trained to end its answers, unlike one that continues a text."""
        return self.usage["answers_end"]

    @property
    def end_id(self) -> int:
        return self.end_ids[0]

    @property
    def end_ids(self) -> list[int]:
        return self.encoder.end_ids(self.is_chat)

    @property
    def total_steps(self) -> int:
        if self.args.max_steps is not None:
            return self.args.max_steps
        per_epoch = math.ceil(len(self.train) / self.args.batch_size)
        return math.ceil(self.args.num_train_epochs * per_epoch)

    @property
    def epochs(self) -> float:
        steps = len(self.train) / self.args.batch_size
        return self.total_steps / (steps if self.kind == "prompts" else math.ceil(steps))

    @property
    def fingerprint(self) -> str:
        """Of all that decides training: the tokens, and the columns if a reward reads them."""
        report = self.train_store.report
        trains_on_columns = self.kind == "prompts" and reads_columns(self.args)
        columns = report.columns_digest if trains_on_columns else ""
        return f"{report.tokens_digest}:{len(self.train)}:{columns}"

    @property
    def rows_digest(self) -> str:
        """Of the rows on both sides of the split, which must be the same on every rank."""
        held_out = [self.eval_store.report.tokens_digest, self.eval.tolist()]
        prompts = [prompt.ids for prompt in self.eval_prompts]
        return digest([self.fingerprint, self.train.tolist(), held_out, prompts])

    def examples(self, step: int) -> list[Example]:
        """A step's examples, a pure function of (seed, step). An epoch's last step may be short."""
        size = self.args.batch_size
        epoch, index = divmod(step - 1, math.ceil(len(self.train) / size))
        order = shuffled(len(self.train), self.args.seed, epoch)[index * size : (index + 1) * size]
        return [example_at(self.train_store, self.train_groups, i) for i in self.train[order]]

    def prompts(self, step: int, draw: int = 0) -> list[Prompt]:
        """A step's prompts. There are always `batch_size` of them: one epoch runs into the next.

        For more prompts within a step, count `draw` up. Each has a shuffled order of its own.
        """
        size, n = self.args.batch_size, len(self.train)
        places, stream = range((step - 1) * size, step * size), [draw] if draw else []
        order = [shuffled(n, self.args.seed, i // n, *stream)[i % n] for i in places]
        return [self.encoder.as_prompt(self.train_store[i]) for i in self.train[order]]

    def scored_prompts(self) -> Iterator[Prompt]:
        """All whose answers a reward may have to score."""
        for i in self.train if self.kind == "prompts" and self.total_steps else []:
            yield self.encoder.as_prompt(self.train_store[i])
        yield from {id(prompt): prompt for prompt in self.eval_prompts}.values()

    def held_out(self) -> list[Example]:
        return [example_at(self.eval_store, self.eval_groups, i) for i in self.eval]

    def group_pairs(self) -> None:
        """Make one example of the pairs that have answers in common."""
        self.train_groups = self.groups_of(self.train_store, self.train)
        self.eval_groups = self.groups_of(self.eval_store, self.eval)
        if (n_groups := len(self.train_groups)) < len(self.train) and self.total_steps:
            say(f"pairs with an answer in common stay together: {n_groups} groups to train on")
        self.train = np.array(list(self.train_groups), int)
        self.eval = np.array(list(self.eval_groups), int)

    def train_rewards(self) -> torch.Tensor:
        rewards = self.train_store.rewards[self.train]
        return torch.tensor(rewards[~np.isnan(rewards)])

    def find_eval_prompts(
        self, args: GenerativeFlags, rows: sources.Rows | None, room: int
    ) -> list[Prompt]:
        """Those of `--eval_prompts_file`; else the held-out rows'; else the training rows'.

        By default a reward gets at least MIN_EVAL_SAMPLES samples, so the rows' prompts may repeat.
        """
        encoder = dataclasses.replace(self.encoder, max_prompt_length=room)
        count, is_exact = args.num_eval_prompts, args.has_exact_eval_count
        if rows:
            encoder.wrap_strings = self.is_chat
            used = sources.named_by_functions(args)
            prompts = prompts_in(rows, encoder, Columns.of(args.rename_columns), used)
            return prompts[: count if is_exact else None]
        if is_exact or not args.has_reward:
            return self.prompts_of_rows(encoder, count)
        prompts = self.prompts_of_rows(encoder, max(count, MIN_EVAL_SAMPLES))
        if len(prompts) < FEW_PROMPTS:
            notice(
                f"eval/reward rests on only {len(prompts)} prompts, so it says little about "
                "others. Raise --validation_split_percentage, or give an --eval_prompts_file."
            )
        temperature = args.temperature if args.eval_temperature is None else args.eval_temperature
        if temperature == 0 or not prompts:  # greedy samples of a prompt would all be the same
            return prompts
        return prompts * math.ceil(MIN_EVAL_SAMPLES / len(prompts))

    def prompts_of_rows(self, encoder: Encoder, count: int) -> list[Prompt]:
        store, indices = self.eval_store, self.eval
        if not len(indices):
            store, indices = self.train_store, self.train
        rows = store.row_numbers[indices]  # every prompt comes once before any comes again
        firsts = np.unique(store.prompt_keys[indices], return_index=True)[1]
        indices = indices[np.argsort(~np.isin(rows, rows[firsts]), kind="stable")]
        items = [store[i] for i in indices[:count]]
        if self.kind == "prompts":
            return [self.encoder.as_prompt(item) for item in items]
        prompts = []
        for record in (item.record for item in items):
            encoder.wrap_strings = self.encoder.uses_chat(record)
            if record.form == "text":  # there is no prompt, so the model continues the opening
                record.turns[1]["content"] = " ".join(record.turns[1]["content"].split()[:4])
            try:
                prompts.append(encoder.as_prompt(encoder.last_prompt(record)))
            except Skip as reason:
                notice(f"no sample for one held-out row: {reason}")
        return prompts
