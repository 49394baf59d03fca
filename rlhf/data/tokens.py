"""Records → token ids, with the trained tokens marked and everything cut to length."""

import bisect
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from rlhf.batch import Example, Sequence
from rlhf.data.layouts import Record, Skip, Turn, reward_of, transcript
from rlhf.data.templates import Template


@dataclass
class Prompt:
    """Something to generate from, with all that a reward may want to know about it."""

    ids: list[int]
    text: str  # as the model reads it, without special tokens
    turns: list[Turn]
    columns: dict[str, Any] = field(default_factory=dict)
    reference: str | None = None  # the row's own answer


@dataclass
class Item:
    """One stored example, and the record from which a prompt for it can be made."""

    example: Example
    record: Record
    was_cut: bool


Build = Callable[[list[Turn]], list[Sequence]]


def newest_exchanges(
    turns: list[Turn], build: Build, limit: int
) -> tuple[list[Turn], list[Sequence]]:
    """Drop the oldest exchanges until the rest fit. The system turn and the last one stay."""
    roles = [None, *(turn["role"] for turn in turns)]
    starts = [i for i in range(len(turns)) if roles[i + 1] == "user" != roles[i]]
    system = turns[:1] if roles[1] == "system" else []

    @functools.cache
    def last(count: int) -> tuple[list[Turn], list[Sequence]]:
        kept = turns if count >= len(starts) else system + turns[starts[-count] :]
        return kept, build(kept)

    def too_long(count: int) -> bool:
        return any(len(sequence.ids) > limit for sequence in last(count)[1])

    high = min(4, len(starts))  # doubling, so that the cost follows the limit and not the length
    while not too_long(high):
        if high == len(starts):
            return last(high)
        high = min(2 * high, len(starts))
    return last(max(1, bisect.bisect_left(range(1, high), True, key=too_long)))


def cut(
    sequences: list[Sequence], max_length: int, max_prompt_length: int, head: int, cue: int
) -> list[Sequence]:
    """Cut a shared prompt on the left, sparing `head` tokens and the cue; then each answer."""
    excess = max(len(sequence.ids) for sequence in sequences) - max_length
    if excess <= 0:
        return sequences
    prompt = min([*s.is_answer, True].index(True) for s in sequences)
    drop = max(min(excess, prompt - max(max_prompt_length, head + cue)), 0)

    def shorten(items: list[Any]) -> list[Any]:
        return (items[:head] + items[head + drop :])[:max_length]

    return [Sequence(shorten(s.ids), shorten(s.is_answer), s.continues) for s in sequences]


def has_text(answer: Turn) -> bool:
    return bool(answer["content"].strip() or answer.get("tool_calls"))


def as_turns(prompt: Turn) -> list[Turn]:
    """A string prompt, for a template. If it is a transcript, its markers must not stand twice."""
    spoken = transcript(prompt["content"])
    return (spoken if spoken and has_text(spoken[-1]) else spoken[:-1]) or [prompt]


def check_pair(record: Record) -> None:
    if not record.pair:
        raise Skip("no chosen and rejected answers. This script needs those two columns")
    if record.pair[0] == record.pair[1]:
        raise Skip("chosen and rejected are the same")


@dataclass
class Encoder:
    """`answers`, `pairs`, `rewarded` and `prompts` each read a record for one kind of script."""

    typed: Template  # for strings used as they are
    chat: Template
    wrap_strings: bool  # whether string prompts go through `chat` too
    max_length: int
    max_prompt_length: int
    reward_column: str = "reward"

    def uses_chat(self, record: Record) -> bool:
        return record.form != "text" and (record.form != "strings" or self.wrap_strings)

    def prepare(self, record: Record) -> tuple[Template, list[Turn]]:
        turns = record.turns
        if not any(turn["role"] == "user" for turn in turns):
            raise Skip("no user turn")
        if record.form == "strings" and self.wrap_strings:
            turns = as_turns(turns[0]) + turns[1:]
        return (self.chat if self.uses_chat(record) else self.typed), turns

    def end_id(self, chat: bool) -> int:
        return (self.chat if chat else self.typed).end_id

    def head(self, ids: list[int]) -> int:
        return int(ids[:1] == [self.typed.tokenizer.bos_token_id])

    def exchange(
        self, template: Template, history: list[Turn], answer: Turn, tools: list[Any]
    ) -> tuple[list[int], list[int]]:
        """The prompt's ids as at inference, and ids after them that decode to the whole answer."""
        prompt, text = template.split(history, answer, tools)
        prompt_ids, whole = template.encode(prompt), template.encode(prompt + text)
        if whole[: len(prompt_ids)] == prompt_ids:
            return prompt_ids, whole[len(prompt_ids) :]
        # One token spans the join. Alone, the answer could gain SentencePiece's leading space,
        # so it is also tried behind texts that it does not merge with.
        decode = template.tokenizer.decode
        for anchor in ("", template.end, "\n", "0"):
            before, both = template.encode(anchor), template.encode(anchor + text)
            ids = both[len(before) :]
            if both[: len(before)] == before and decode(prompt_ids + ids) == decode(whole):
                return prompt_ids, ids
        raise Skip("the answer cannot be tokenized apart from its prompt")

    def conversation(
        self, template: Template, turns: list[Turn], tools: list[Any]
    ) -> list[Sequence]:
        """Train on every answer, each after exactly the ids that it would follow at inference."""
        sequences: list[Sequence] = []
        first_user = next(i for i, turn in enumerate(turns) if turn["role"] == "user")
        for i in range(first_user, len(turns)):
            if not is_trained(turns[i]):
                continue
            prompt, answer = self.exchange(template, turns[:i], turns[i], tools)
            if i < len(turns) - 1 and not template.ends_every_turn:
                answer = answer[:-1]
            sequence = Sequence.join(prompt, answer)
            if sequences and prompt[: len(sequences[-1].ids)] == sequences[-1].ids:
                earlier = sequences.pop()
                sequence.is_answer[: len(earlier.ids)] = earlier.is_answer
            sequence.continues = bool(sequences)
            sequences.append(sequence)
        return sequences

    def finish(self, template: Template, groups: list[list[Sequence]]) -> tuple[Example, bool]:
        """Cut each group of sequences that share a prompt."""
        lengths = (self.max_length, self.max_prompt_length)
        sequences = [
            sequence
            for group in groups
            for sequence in cut(group, *lengths, self.head(group[0].ids), template.cue_length)
        ]
        if not sequences or not all(any(sequence.is_answer[1:]) for sequence in sequences):
            raise Skip("no answer token is left to train on. Raise --max_length")
        for sequence in sequences:
            sequence.is_answer[0] = False  # nothing comes before it to predict it from
        too_long = any(len(s.ids) > self.max_length for group in groups for s in group)
        return Example(sequences), too_long

    def last_answers(self, record: Record, answers: list[Turn]) -> Item:
        template, turns = self.prepare(record)
        if not has_text(answers[0]):
            raise Skip("the answer is empty")

        def build(kept: list[Turn]) -> list[Sequence]:
            return [Sequence.join(*self.exchange(template, kept, a, record.tools)) for a in answers]

        kept, sequences = newest_exchanges(turns, build, self.max_length)
        example, was_cut = self.finish(template, [sequences])
        return Item(example, record, was_cut or len(kept) < len(turns))

    def answers(self, record: Record) -> list[Item]:
        if record.pair:
            return [self.last_answers(record, record.pair[:1])]
        template, turns = self.prepare(record)
        turns = turns[: max((i + 1 for i, t in enumerate(turns) if is_trained(t)), default=0)]
        if not any(turn["role"] == "user" for turn in turns):
            raise Skip("the answer is missing or empty")
        build = functools.partial(self.conversation, template, tools=record.tools)
        kept, sequences = newest_exchanges(turns, build, self.max_length)
        example, was_cut = self.finish(template, [[sequence] for sequence in sequences])
        return [Item(example, record, was_cut or len(kept) < len(turns))]

    def pairs(self, record: Record) -> list[Item]:
        check_pair(record)
        return [self.last_answers(record, record.pair)]

    def rewarded(self, record: Record) -> list[Item]:
        rewards = [1.0, -1.0] if record.pair else [reward_of(record, self.reward_column)]
        items = self.pairs(record) if record.pair else self.answers(record)
        items[0].example.rewards = rewards
        return items

    def prompts(self, record: Record, only_last: bool = False) -> list[Item]:
        """One for each user turn that awaits an answer; a pair has only its last."""
        if record.form == "text":
            record = Record([record.turns[1] | {"role": "user"}], "strings", columns=record.columns)
        template, turns = self.prepare(record)
        turns = turns + record.pair[:1]
        roles = [*(turn["role"] for turn in turns), None]
        ends = [i + 1 for i in range(len(turns)) if roles[i] == "user" != roles[i + 1]]
        limit, items = self.max_prompt_length, []

        def build(kept: list[Turn]) -> list[Sequence]:
            return [Sequence.join(template.encode(template.render(kept, record.tools, True)), [])]

        for end in [len(turns) - 1] if record.pair else ends[-only_last:]:
            kept, [whole] = newest_exchanges(turns[:end], build, limit)
            if len(whole.ids) > limit <= self.head(whole.ids) + template.cue_length:
                raise Skip("the template's cue alone fills the prompt. Raise --max_prompt_length")
            if not whole.ids or (template is self.typed and not has_text(kept[-1])):
                raise Skip("the prompt is empty")
            sequences = cut([whole], limit, limit, self.head(whole.ids), 0)
            asked = Record(kept, record.form, turns[end : end + 1], record.tools, record.columns)
            items.append(Item(Example(sequences), asked, len(kept) < end or len(whole.ids) > limit))
        return items

    def last_prompt(self, record: Record) -> Item:
        return self.prompts(record, only_last=True)[0]

    def as_prompt(self, item: Item) -> Prompt:
        """From an item of `prompts`, whose record has the row's own answer in `pair`."""
        ids, record = item.example.sequences[0].ids, item.record
        text = self.typed.tokenizer.decode(ids, skip_special_tokens=True)
        reference = record.pair[0]["content"] if record.pair else None
        return Prompt(ids, text, record.turns, record.columns, reference)


def is_trained(turn: Turn) -> bool:
    return turn["role"] == "assistant" and has_text(turn) and turn.get("weight", 1) != 0
