"""Examples of tokens, and the flat tensors that a model and a loss see of them."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from rlhf.attention import Packing, to_device

MIN_SHARED = 16  # tokens; a shorter prefix is cheaper for two examples to repeat than to share


@dataclass
class Sequence:
    ids: list[int]
    is_answer: list[bool]
    # True if this carries on the episode of the sequence before it. A chat template that rewrites
    # earlier turns makes one conversation into several sequences.
    continues: bool = False

    @property
    def prompt_length(self) -> int:
        """The tokens before the first of an answer."""
        return self.is_answer.index(True) if any(self.is_answer) else len(self.ids)

    @staticmethod
    def join(prompt: list[int], answer: list[int]) -> "Sequence":
        return Sequence(prompt + answer, [False] * len(prompt) + [True] * len(answer))


@dataclass(eq=False)  # compared by identity, so that it can key a dict
class Example:
    """What a batch is made of: one sequence, or a chosen and then a rejected one."""

    sequences: list[Sequence]
    rewards: list[float] = field(default_factory=list)  # ILQL's, one for each episode

    @property
    def n_answer_tokens(self) -> int:
        return sum(sum(sequence.is_answer[1:]) for sequence in self.sequences)


@dataclass
class Batch:
    """A micro-batch. N counts its scored tokens and S its sequences, continued ones as one."""

    examples: list[Example]
    input_ids: Tensor  # [1, T] packed, or [rows, T] padded on the right
    position_ids: Tensor
    packing: Packing | None
    rows: Tensor  # [N] where, in the flattened hidden states, each scored token is predicted
    targets: Tensor  # [N] the tokens that they predict
    is_answer: Tensor  # [N] false only for the prompt tokens of `include_prompt`
    seq: Tensor  # [N] the sequence of each, from 0 to S − 1
    n_sequences: int
    rewards: Tensor  # [S], or empty
    include_prompt: bool = False

    @property
    def is_last(self) -> Tensor:
        """[N] true at the last scored token of each sequence."""
        return self.seq != torch.cat([self.seq[1:], self.seq.new_full((1,), -1)])

    def answer_sum(self, x: Tensor) -> Tensor:
        """[N] → [S]"""
        return x.new_zeros(self.n_sequences).index_add(0, self.seq, x * self.is_answer)

    def answer_mean(self, x: Tensor) -> Tensor:
        """[N] → [S]"""
        return self.answer_sum(x) / self.answer_sum(torch.ones_like(x))


def count_answer_tokens(examples: list[Example]) -> int:
    return sum(example.n_answer_tokens for example in examples)


def common_prefix(a: list[int] | str, b: list[int] | str) -> int:
    """How many leading items the two share."""
    pairs = enumerate(zip(a, b, strict=False))
    return next((i for i, (x, y) in pairs if x != y), min(len(a), len(b)))


def spans_of(example: Example, before: Example | None = None) -> list[tuple[int, int]]:
    """For each sequence, how many inputs it shares with the one before it, and how many are left.

    A sequence's last token predicts nothing, so it is no input.
    """
    previous, spans = before.sequences[-1].ids[:-1] if before else [], list[tuple[int, int]]()
    for sequence in example.sequences:
        inputs = sequence.ids[:-1]
        shared = common_prefix(inputs, previous)
        if shared < MIN_SHARED and not spans:
            shared = 0
        spans.append((shared, len(inputs) - shared))
        previous = inputs
    return spans


def collate(
    examples: list[Example],
    device: torch.device,
    *,
    packed: bool,
    include_prompt: bool = False,
    share: bool = True,
) -> Batch:
    """Lay examples out for one forward pass. This is the one place where labels shift.

    Packed, all sequences lie end to end, and each leaves out the prefix that it shares with the one
    before it: in its own example and, if `share`, in the last. Padded, nothing is shared.
    `include_prompt` also scores the prompt of each example's first sequence.
    """
    width = max((len(s.ids) - 1 for example in examples for s in example.sequences), default=1)
    ids: list[int] = []
    positions: list[int] = []
    scored = [np.zeros((4, 0), int)]  # the row, target, is_answer and seq of each scored token
    spans, seq, rows, before = [], -1, np.arange(0), None
    for example in examples:
        own_spans = spans_of(example, before) if packed else [(0, width)] * len(example.sequences)
        for sequence, (shared, own) in zip(example.sequences, own_spans, strict=True):
            # The state at position p predicts the token at p + 1.
            inputs, targets = sequence.ids[:-1], sequence.ids[1:]
            rows = np.r_[rows[:shared], len(ids) : len(ids) + len(inputs) - shared]
            ids += inputs[shared:] if packed else inputs + [0] * (width - len(inputs))
            positions += range(shared, shared + own)

            seq += not sequence.continues
            whole = include_prompt and sequence is example.sequences[0]
            is_answer = np.array(sequence.is_answer[1:], bool)
            table = np.array([rows, targets, is_answer, np.full(len(rows), seq)], int)
            scored.append(table[:, is_answer | whole])
        spans += own_spans
        before = example if share else None
    if not examples:  # a rank without examples runs one unscored token, to take part in backward
        ids, positions, spans = [0], [0], [(0, 1)]

    shape = (1, -1) if packed else (-1, width)
    columns = to_device(np.concatenate(scored, axis=1), device).contiguous()
    rewards = [reward for example in examples for reward in example.rewards]
    return Batch(
        examples=examples,
        input_ids=to_device(ids, device).view(shape),
        position_ids=to_device(positions, device).view(shape),
        packing=Packing(spans, device) if packed else None,
        rows=columns[0],
        targets=columns[1],
        is_answer=columns[2].bool(),
        seq=columns[3],
        n_sequences=seq + 1,
        rewards=to_device(rewards, device, torch.get_default_dtype()),
        include_prompt=include_prompt,
    )
