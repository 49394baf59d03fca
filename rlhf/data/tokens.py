"""Records → token ids, with the trained tokens marked."""

import copy
import functools
import itertools
from dataclasses import dataclass, field, replace
from typing import Any

from rlhf.batch import Sequence
from rlhf.data.cuts import Cutter, Item, prompt_length
from rlhf.data.layouts import Record, reward_of
from rlhf.data.templates import USER, Template
from rlhf.data.turns import Skip, Turn, as_turns, has_text, is_trained

FEW_ANSWERS = 8
# Each sequence of a conversation repeats its history, so their total grows as the square.
MOST_SEQUENCES = 64
MOST_TOKENS = 2**17  # more prompts than that are taken from it only while they total less
NO_ANSWER, MARKED = "the answer is missing or empty", "the answer is marked as not for training"


@dataclass
class Prompt:
    """Something to generate from, with all that a reward may want to know about it."""

    ids: list[int]
    text: str  # as the model reads it, without special tokens
    turns: list[Turn]
    columns: dict[str, Any] = field(default_factory=dict)
    reference: str | None = None  # the row's own answer
    prefill: str = ""  # the start of the answer, with which `ids` end
    tools: list[Any] = field(default_factory=list)
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    own_columns: dict[str, Any] = field(default_factory=dict)  # such as `question` and `system`
    on_request: dict[str, Any] = field(default_factory=dict)  # for a reward function that names it
    typed: str | None = None  # the row's prompt, if it is a string
    answer_indent: str = ""  # whitespace that the template, and not the row, puts before an answer

    @property
    def question(self) -> str:
        """As the user wrote it: the row's string, or a conversation's last user message."""
        asked = [turn["content"] for turn in self.turns if turn["role"] == "user"]
        return self.typed or (asked[-1] if asked else self.text)

    @property
    def key(self) -> str:
        """The same for all samples of one prompt. Later turns of a rollout change only the text."""
        return str(self.turns or self.text)


def check_pair(record: Record) -> None:
    if not record.pair:
        raise Skip(
            "this script needs a chosen and a rejected answer, or an answer with a rating, whose "
            "column --reward_column names"
        )
    if record.pair[0] == record.pair[1]:
        raise Skip("chosen and rejected are the same")
    if any(answer.get("train") is False for answer in record.pair):
        raise Skip(MARKED)


def exchange(template: Template, history: list[Turn], answer: Turn) -> Sequence:
    """The prompt's ids as at inference, and ids after them that decode to the whole answer."""
    prompt, text = template.split(history, answer)
    prompt_ids, whole = template.encode(prompt), template.encode(prompt + text)
    if whole[: len(prompt_ids)] == prompt_ids:
        return Sequence.join(prompt_ids, whole[len(prompt_ids) :])
    # One token spans the join. Alone, the answer could gain SentencePiece's leading space,
    # so it is also tried behind texts that it does not merge with.
    decode = template.tokenizer.decode
    for anchor in ("", template.end, "\n", "0"):
        before, both = template.encode(anchor), template.encode(anchor + text)
        ids = both[len(before) :]
        if both[: len(before)] == before and decode(prompt_ids + ids) == decode(whole):
            return Sequence.join(prompt_ids, ids)
    raise Skip("the answer cannot be tokenized apart from its prompt")


def through(template: Template, history: list[Turn], turns: list[Turn], i: int) -> Sequence:
    """`history`, and then the answer `turns[i]`. In a transcript, only the last answer ends."""
    sequence = exchange(template, history, turns[i])
    if i < len(turns) - 1 and template.is_transcript:
        del sequence.ids[-1], sequence.is_answer[-1]
    return sequence


def add_turn(sequences: list[Sequence], sequence: Sequence) -> None:
    """If it only adds to a conversation's last sequence, it takes that one's place."""
    if sequences and sequence.ids[: (n := len(sequences[-1].ids))] == sequences[-1].ids:
        sequence.is_answer[:n] = sequences.pop().is_answer
    sequence.continues = bool(sequences)
    sequences.append(sequence)


def every_answer(cutter: Cutter, turns: list[Turn]) -> list[Sequence]:
    """Train on each answer after exactly the ids that it would follow at inference."""
    template, answers = cutter.template, [i for i, turn in enumerate(turns) if is_trained(turn)]
    if len(answers) > FEW_ANSWERS and (whole := piece_by_piece(template, turns, answers)):
        return [whole]
    sequences: list[Sequence] = []
    for i in answers:
        sequence = through(template, turns[:i], turns, i)
        add_turn(sequences, sequence)
        is_full = len(sequence.ids) - prompt_length(sequences[:1]) > cutter.max_length
        if is_full or len(sequences) > cutter.most_sequences:  # no later answer fits
            break
    return sequences


def piece_by_piece(template: Template, turns: list[Turn], answers: list[int]) -> Sequence | None:
    """The same in linear time, or None if the template does more than append each turn.

    What an answer adds is learnt from a conversation that begins at the answer before it.
    """
    first, last, scratch = answers[0], answers[-1], copy.copy(template)
    whole = through(template, turns[:first], turns, first)
    for previous, i in itertools.pairwise(answers):
        scratch.written = []
        try:
            before = through(scratch, [USER], turns, previous).ids
            after = through(scratch, [USER, *turns[previous:i]], turns, i)
        except Skip:
            return None
        if after.ids[: len(before)] != before:
            return None
        whole.ids += after.ids[len(before) :]
        whole.is_answer += after.is_answer[len(before) :]
    return whole if whole.ids == through(template, turns[:last], turns, last).ids else None


def to_train_on(item: Item) -> Item:
    sequences = [s for s in item.example.sequences if any(s.is_answer) or not s.continues]
    if not all(any(sequence.is_answer[1:]) for sequence in sequences):
        raise Skip("no answer token is left to train on. Raise --max_length")
    for sequence in sequences:
        sequence.is_answer[0] = False  # nothing comes before it to predict it from
    item.example.sequences = sequences
    return item


def unanswered(template: Template, history: list[Turn], answer: Turn) -> Sequence:
    return Sequence.join(template.encode(template.prompt(history, answer)), [])


@dataclass
class Encoder:
    """`answers`, `pairs`, `rewarded` and `prompts` each read a record for one kind of script."""

    typed: Template  # for strings used as they are
    chat: Template
    wrap_strings: bool  # whether string prompts go through `chat` too
    max_length: int
    max_prompt_length: int
    reward_column: str = "reward"
    stop_tokens: list[str] = field(default_factory=list)  # those of the model's generation config

    def uses_chat(self, record: Record) -> bool:
        return record.form != "text" and (record.form != "strings" or self.wrap_strings)

    def end_ids(self, chat: bool) -> list[int]:
        """Where sampling stops: at the end of an answer, at that of a tool call, and at EOS."""
        template = self.chat if chat else self.typed
        ends = dict.fromkeys([template.end, template.call_end, self.typed.end])
        return template.tokenizer.convert_tokens_to_ids(list(ends))

    def is_wrapped(self, prompt: str) -> bool:
        return self.chat.has_wrapped(prompt)

    def prepare(self, record: Record) -> tuple[Cutter, list[Turn], list[Turn]]:
        """The row's template and lengths, the turns that it gives as a prompt, and the rest."""
        prompt, rest = record.turns[: record.n_prompt], record.turns[record.n_prompt :]
        if not any(turn["role"] == "user" for turn in record.turns):
            raise Skip("no user turn")
        if record.form == "strings" and self.wrap_strings and prompt:
            prompt = as_turns(prompt[0])
        is_chat, lengths = self.uses_chat(record), (self.max_length, self.max_prompt_length)
        template = self.chat if is_chat else self.typed
        asked = [turn for turn in prompt + rest if turn["role"] == "user"]
        if is_chat and self.is_wrapped(asked[0]["content"]):
            if len(asked) > 1 or record.tools or (prompt + rest)[0] is not asked[0]:
                raise Skip("a turn holds the template's markers, and others stand beside it")
            template, is_chat = self.typed.ending_like(self.chat), False
        cutter = Cutter(record, template.for_row(record), *lengths, is_chat)
        cutter.most_sequences = MOST_SEQUENCES
        return cutter, prompt, rest

    def check_ends(self, answers: list[Turn]) -> None:
        """An end token inside an answer would teach the model to stop there."""
        ends = [self.chat.end, self.chat.call_end, self.typed.end, *self.stop_tokens]
        for answer in answers:
            others = [answer.get("reasoning_content", ""), answer.get("tool_calls", [])]
            for end in filter(None, ends):
                if end in answer["content"].rstrip().removesuffix(end) or end in str(others):
                    raise Skip(f"the answer holds the end token {end}, where sampling would stop")

    def last_answers(self, record: Record, answers: list[Turn]) -> Item:
        cutter, prompt, _ = self.prepare(record)
        if not is_trained(answers[0]):
            raise Skip(MARKED if has_text(answers[0]) else NO_ANSWER)
        self.check_ends(answers)
        return to_train_on(cutter.fit_answers(prompt, answers, exchange))

    def answers(self, record: Record) -> list[Item]:
        if record.pair:
            return [self.last_answers(record, record.pair[:1])]
        cutter, prompt, rest = self.prepare(record)
        turns = prompt + rest
        start = max(len(prompt), [turn["role"] for turn in turns].index("user"))
        turns[:start] = [turn | {"train": False} for turn in turns[:start]]
        end = max((i + 1 for i, turn in enumerate(turns) if is_trained(turn)), default=0)
        if not end:
            raise Skip(MARKED if any(turn.get("train") is False for turn in rest) else NO_ANSWER)
        if record.form != "text":  # plain text may be several documents, or a whole templated chat
            self.check_ends(list(filter(is_trained, turns)))
        build = functools.partial(every_answer, cutter)
        return [to_train_on(cutter.fit(turns[:end], build))]

    def check_sides_differ(self, item: Item) -> Item:
        chosen, rejected = item.example.sequences
        if chosen.ids == rejected.ids:
            cause = (
                "the cut. Raise --max_length" if item.was_cut else "the template and the tokenizer"
            )
            raise Skip(f"chosen and rejected are the same after {cause}")
        return item

    def pairs(self, record: Record) -> list[Item]:
        check_pair(record)
        return [self.check_sides_differ(self.last_answers(record, record.pair))]

    def rewarded(self, record: Record) -> list[Item]:
        rewards = [1.0, -1.0] if record.pair else [reward_of(record, self.reward_column)]
        items = self.pairs(record) if record.pair else self.answers(record)
        items[0].example.rewards = rewards
        return items

    def prompts(self, record: Record, only_last: bool = False) -> list[Item]:
        """The row's prompt or, in a plain conversation, one for each question."""
        if record.form == "text":
            text = record.turns[1] | {"role": "user"}
            record = replace(record, turns=[text], form="strings", n_prompt=1)
        cutter, prompt, rest = self.prepare(record)
        limit = cutter.max_length = self.max_prompt_length
        turns = prompt + rest + record.pair[:1]
        items: list[Item] = []
        roles = [*(turn["role"] for turn in turns), None]
        system = [i for i, role in enumerate(roles) if role == "system"]
        ends = [i + 1 for i in range(len(turns)) if roles[i] == "user" != roles[i + 1]]
        ends = [len(prompt)] if prompt else ends[-only_last:]
        typed = record.turns[0]["content"] if record.form == "strings" and prompt else None
        tokens = 0
        for end in ends:
            if len(items) >= cutter.most_sequences and tokens > MOST_TOKENS:
                items[0].notes.add("the last questions of a very long conversation")
                break
            start = max(end - limit, 0)  # a turn takes a token at least, so no older one can fit
            history = [turns[i] for i in system if i < start] + turns[start:end]
            answer = turns[end : end + 1]
            begun: list[Turn] = [turn | {"content": ""} for turn in answer if turn.get("prefill")]
            item = cutter.fit_answers(history, begun or [{}], unanswered)
            if not item.example.sequences[0].ids or not (cutter.is_chat or has_text(history[-1])):
                raise Skip("the prompt is empty")
            item.record = replace(record, turns=item.kept, pair=answer, typed=typed)
            tokens += len(item.example.sequences[0].ids)
            items.append(item)
        return items

    def last_prompt(self, record: Record) -> Item:
        return self.prompts(record, only_last=True)[0]

    def as_prompt(self, item: Item) -> Prompt:
        """From an item of `prompts`, whose record has the row's own answer in `pair`."""
        ids, record = item.example.sequences[0].ids, item.record
        text = self.typed.tokenizer.decode(ids, skip_special_tokens=True)
        prompt = Prompt(ids, text, record.turns, record.columns, own_columns=record.own_columns)
        prompt.typed = record.typed
        prompt.answer_indent = self.chat.answer_indent if self.uses_chat(record) else ""
        for answer in record.pair:
            prompt.prefill = answer.get("prefill", "")
            prompt.reference = answer["content"] or (None if prompt.prefill else "")
        return replace(prompt, tools=record.tools, template_kwargs=record.template_kwargs)
