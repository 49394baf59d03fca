"""How older runs read and split their rows. Only a run that resumes one of theirs comes here.

Its rows must give the same tokens, and it must not train on those that it held out. The changes:

    version 2   a chat is truncated inside its messages; a pair whose sides are equal is skipped
    version 3   strings go through a chat model's template; rows are held out by their prompt
    version 4   an answer with an end token is skipped; rated answers are compared, and grouped;
                the evaluation's prompts are left out of training; a reward model gets one BOS
"""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlhf.compat.old_runs import DATA_VERSION
from rlhf.data import split
from rlhf.data.cuts import Cutter, Item
from rlhf.data.dataset import Kind
from rlhf.data.layouts import Record
from rlhf.data.loader import Loader
from rlhf.data.reward_inputs import RewardEncoder, default_form
from rlhf.data.sources import Rows
from rlhf.data.store import Store
from rlhf.data.tokens import Encoder
from rlhf.data.turns import Turn
from rlhf.flags.groups import TrainingFlags
from rlhf.flags.values import resumed_record


def loader_for(args: TrainingFlags, kind: Kind) -> Loader:
    version = resumed_record(args).get("data_version", DATA_VERSION)
    loader = (OldLoader if version < DATA_VERSION else Loader)(args, kind)
    loader.version = version
    return loader


@dataclass
class OldEncoder(Encoder):
    version: int = 3

    def is_wrapped(self, prompt: str) -> bool:
        return self.version == 3 and self.chat.has_cue(prompt)

    def prepare(self, record: Record) -> tuple[Cutter, list[Turn], list[Turn]]:
        cutter, prompt, rest = super().prepare(record)
        cutter.spares_headers = self.version > 1
        if self.version < 3:
            cutter.most_sequences = sys.maxsize
        return cutter, prompt, rest

    def check_ends(self, answers: list[Turn]) -> None:
        pass

    def check_sides_differ(self, item: Item) -> Item:
        return super().check_sides_differ(item) if self.version > 1 else item


class OldRewardEncoder(RewardEncoder):
    def unprefilled(self, answer: Turn) -> Turn:
        return answer

    def without_bos(self, tokenizer: Any, prompt: str) -> str:
        return prompt


class OldLoader(Loader):
    def without(self, rows: Rows, held: Rows) -> Rows | None:
        return super().without(rows, held) if self.version == 3 else rows

    def compared(self, rows: Rows) -> Rows:
        return rows

    def encoder(self, native: str | None) -> Encoder:
        encoder = OldEncoder(**vars(super().encoder(native)), version=self.version)
        if self.version < 3 and self.args.template_name == "auto":
            encoder.wrap_strings = False
        return encoder

    def reward_encoder(self, encoder: Encoder, native: str | None) -> RewardEncoder:
        default = default_form(self.tokenizer, {}, bool(native or encoder.wrap_strings))
        return OldRewardEncoder(encoder, self.args.reward_input or default)

    def hold_out(self, store: Store) -> split.Split:
        if self.version < 3:
            return split.hold_out_keys(store.row_numbers, len(store), self.args)
        return split.hold_out_keys(*split.keys_to_split_by(store, self.args), self.args)

    def leave_out(self, store: Store, train: np.ndarray, held: Rows) -> np.ndarray:
        return train

    def groups_of(self, store: Store, indices: np.ndarray) -> dict[int, list[int]]:
        return {i: [i] for i in indices.tolist()}
