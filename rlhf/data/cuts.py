"""Fit a row to a length, taking the least that will do and never a template's own text."""

import bisect
import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from rlhf.batch import Example, Sequence
from rlhf.data.layouts import Record
from rlhf.data.templates import Template
from rlhf.data.turns import Skip, Turn, is_trained

Build = Callable[[list[Turn]], list[Sequence]]
Encode = Callable[[Template, list[Turn], Turn], Sequence]  # of a history and its answer
ALPACA = ["instruction", "input"]  # cut apart, so that a long input does not cost the task


@dataclass
class Item:
    """One example, and the record from which a prompt for it can be made."""

    example: Example
    record: Record
    was_cut: bool = False
    notes: set[str] = field(default_factory=set)  # on what the template left out
    kept: list[Turn] = field(default_factory=list)  # the turns that were not dropped, uncut


def prompt_length(sequences: list[Sequence]) -> int:
    return min(sequence.prompt_length for sequence in sequences)


@dataclass
class Cutter:
    record: Record
    template: Template
    max_length: int
    max_prompt_length: int  # what a prompt keeps, however long its answer is
    is_chat: bool
    spares_headers: bool = True  # whether a chat is cut inside its messages
    most_sequences: int = sys.maxsize  # into which a template may part one conversation

    def clip(self, value: Any) -> Any:
        """Drop the middle of any text or list too long for a cut to keep, before tokenizing."""
        if isinstance(value, dict):
            return {key: self.clip(x) for key, x in value.items()}
        if isinstance(value, list):  # an item takes a token at least
            n = self.max_length
            return [self.clip(x) for x in value[:n] + value[n:][-n:]]
        size = 8 * self.max_length + 4096  # characters to keep at each end; it doubles if too few
        while isinstance(value, str) and len(value) > 2 * size:
            ends = value[:size], value[-size:]
            if all(len(self.template.encode(end)) > self.max_length + 256 for end in ends):
                return ("</think>" if "</think>" in value[size:-size] else "").join(ends)
            size *= 2
        return value

    def fit(self, turns: list[Turn], build: Build, trains_turns: bool = True) -> Item:
        """Drop the oldest exchanges, then cut the prompt, then the answers, until the row fits."""
        self.template.written, self.template.tools = [], self.clip(self.template.tools)
        kept, sequences = self.drop_oldest(turns, lambda kept: build(self.clip(kept)))
        notes = self.template.left_out(clipped := self.clip(kept))
        excess = max(len(sequence.ids) for sequence in sequences) - self.max_length
        if excess <= 0:
            was_cut = len(kept) < len(turns) or len(sequences) > self.most_sequences
            return Item(Example(sequences), self.record, was_cut, notes, kept)
        length = prompt_length(sequences)
        target = max(length - excess, self.max_prompt_length)
        cuts_inside = self.is_chat and self.spares_headers
        if cuts_inside and length > target:
            n = [*map(is_trained, clipped)].index(True) if trains_turns else len(clipped)
            sequences = self.shorten(clipped[:n], lambda: build(clipped), length, target)
        drop, tokenizer = 0 if cuts_inside else max(length - target, 0), self.template.tokenizer
        head = int(sequences[0].ids[0] in (tokenizer.bos_token_id, tokenizer.cls_token_id))
        for items in (items for s in sequences for items in (s.ids, s.is_answer)):
            del items[head : head + drop], items[self.max_length :]
        return Item(Example(sequences), self.record, True, notes, kept)

    def fit_answers(self, prompt: list[Turn], answers: list[Turn], encode: Encode) -> Item:
        """Answers that share a prompt, and so its cut."""
        answers, template = self.clip(answers), self.template
        item = self.fit(prompt, lambda turns: [encode(template, turns, a) for a in answers], False)
        item.notes |= template.left_out(answers)
        return item

    def drop_oldest(self, turns: list[Turn], build: Build) -> tuple[list[Turn], list[Sequence]]:
        """Drop the oldest exchanges until the rest fit. System turns and the last exchange stay."""
        roles = [None, *(turn["role"] for turn in turns)]
        starts = [i for i in range(len(turns)) if roles[i + 1] == "user" != roles[i]]

        @functools.cache
        def last(count: int) -> tuple[list[Turn], list[Sequence]]:
            start = starts[-count] if count < len(starts) else 0
            kept = [turn for turn in turns[:start] if turn["role"] == "system"] + turns[start:]
            return kept, build(kept)

        def too_long(count: int) -> bool:
            lengths = [len(sequence.ids) for sequence in last(count)[1]]
            return max(lengths) > self.max_length or len(lengths) > self.most_sequences

        high = min(4, len(starts))  # doubling, so that the cost follows the limit, not the length
        while not too_long(high):
            if high == len(starts):
                return last(high)
            high = min(2 * high, len(starts))
        return last(max(1, bisect.bisect_left(range(1, high), True, key=too_long)))

    def shorten(self, turns: list[Turn], build: Callable, length: int, target: int) -> Any:
        """Cut the longest turns on the left, in place, until their prompt has `target` tokens."""
        texts = [
            (turn, key, turn[key], self.template.encode(turn[key]))
            for turn in turns
            for key in (ALPACA if all(map(turn.get, ALPACA)) else ["content"])
            if turn["role"] != "system"
        ]
        sizes = [len(ids) for *_, ids in texts]
        fixed = length - sum(sizes)  # system text, tools and role headers
        # However much those take, the question gets a share of what is left.
        target = max(target, fixed + min(self.max_prompt_length, self.max_length - fixed) // 2)
        room, caps = target - fixed, range(1, max(sizes) + 2)
        while cap := bisect.bisect(caps, room, key=lambda cap: sum(min(n, cap) for n in sizes)):
            for turn, key, text, ids in texts:
                size = len(self.template.tokenizer.decode(ids[-cap:]).lstrip("\ufffd"))
                turn[key] = text[max(len(text) - size, 0) :] if len(ids) > cap else text
                if key == "input":
                    turn["content"] = f"{turn['instruction']}\n\n{turn['input']}"
            if (excess := prompt_length(sequences := build()) - target) <= 0:
                return sequences
            room -= excess  # tokens merged differently at the cut
        flag = "max_length" if self.max_prompt_length < self.max_length else "max_prompt_length"
        raise Skip(f"the system text, tools and role headers leave no room. Raise --{flag}")
