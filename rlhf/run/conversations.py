"""Conversations between the model and a user's function, such as a tool or a game."""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rlhf.data import Prompt
from rlhf.data.sources import load_function
from rlhf.data.templates import ANSWER, USER, Template
from rlhf.data.turns import Skip, Turn, conversation
from rlhf.fast.prompt_cache import caching_prompts
from rlhf.flags.groups import GenerativeFlags, InferenceFlags
from rlhf.generate import Completion
from rlhf.messages import UserError
from rlhf.run.process import active
from rlhf.run.samples import Sample, raw_text
from rlhf.run.user_functions import call_each

Write = Callable[[list[list[int]], list[list[int]]], list[Completion]]  # of prompts and seeds


def converse(
    args: GenerativeFlags | InferenceFlags,
    template: Template,
    prompts: list[Prompt],
    seeds: list[list[int]],
    write: Write,
) -> list[Sample]:
    """A sample of each prompt, which goes on for as long as `--reply_fn` replies.

    All the conversations take their turns together. Before each turn the model reads what it would
    be served: the whole conversation, through its template.
    """
    if not args.reply_fn:
        return list(map(Sample, prompts, write([prompt.ids for prompt in prompts], seeds)))
    with caching_prompts() as cache:

        def write_turn(ids: list[list[int]], seeds: list[list[int]]) -> list[Completion]:
            cache.next_turn()
            return write(ids, seeds)

        return take_turns(args, template, prompts, seeds, write_turn)


def take_turns(
    args: GenerativeFlags | InferenceFlags,
    template: Template,
    prompts: list[Prompt],
    seeds: list[list[int]],
    write: Write,
) -> list[Sample]:
    samples = list(map(Sample, prompts, write([prompt.ids for prompt in prompts], seeds)))
    reply = load_function(args.reply_fn or "", "--reply_fn")
    room = (args.max_length or 0) - args.max_new_tokens
    for turn in range(1, args.max_turns + 1):
        for sample in (s for s in samples if not s.completion.ended):
            sample.ended_by = "room"
        going = [i for i, sample in enumerate(samples) if not sample.ended_by]
        histories = [so_far(samples[i], template, args.stop_sequences) for i in going]
        offers = [
            prompts[i].own_columns | prompts[i].columns | {"messages": copy.deepcopy(history)}
            for i, history in zip(going, histories, strict=True)
        ]
        with active.interruptible():
            results = call_each(reply, offers, "--reply_fn", "fn(messages, **columns)")
        replies = map(as_messages, results)

        follow_ups = {}
        for i, history, messages in zip(going, histories, replies, strict=True):
            if not messages or turn == args.max_turns:
                samples[i].ended_by = "turns" if messages else "reply"
            elif not (prompt := next_prompt(prompts[i], history, messages, template)):
                samples[i].ended_by = "template"
            elif len(prompt.ids) > room:
                samples[i].ended_by = "room"
            else:
                follow_ups[i] = prompt
        if not follow_ups:
            break
        ids = [prompt.ids for prompt in follow_ups.values()]
        turn_seeds = [[*seeds[i], 0, turn] for i in follow_ups]  # no first turn has such a seed
        completions = write(ids, turn_seeds)
        for (i, prompt), completion in zip(follow_ups.items(), completions, strict=True):
            samples[i].earlier.append((samples[i].completion, prompt))
            samples[i].completion = completion
    return samples


def so_far(sample: Sample, template: Template, stops: list[str]) -> list[Turn]:
    """The conversation, up to the turn that the model has just ended."""
    prompt = sample.prompts[-1]
    text = prompt.prefill + raw_text(template.tokenizer, prompt, sample.completion, stops)
    # What a template writes round any answer, such as a space, the model has written too.
    frame = template.for_row(prompt).split([USER], ANSWER)[1].removesuffix(template.end)
    before, _, after = frame.partition(ANSWER["content"])
    content = text.removeprefix(before).removesuffix(after)
    return [*prompt.turns, {"role": "assistant", "content": content}]


def as_messages(result: Any) -> list[Turn]:
    if result is None or isinstance(result, str):
        return [] if result is None else [{"role": "user", "content": result}]
    try:
        messages = conversation(result if isinstance(result, list) else [result])
        if messages and messages[-1]["role"] == "assistant":
            raise Skip("the last message is the assistant's")
    except Skip as reason:
        raise UserError(
            f"--reply_fn returned {result!r:.200}: {reason}. Let it return a user's text, a "
            "message with a role and content, a list of messages, or None for the end."
        ) from None
    return messages


def next_prompt(
    opening: Prompt, history: list[Turn], messages: list[Turn], template: Template
) -> Prompt | None:
    """None if the template refuses what the model has written."""
    is_restated = messages[0]["role"] == "assistant"  # the model's turn, say as `tool_calls`
    turns = (history[:-1] if is_restated else history) + messages
    template = template.for_row(opening)
    try:
        if template.has_wrapped(opening.turns[0]["content"]):
            raise Skip("its prompt has been through the template already. Give it as messages")
        ids = template.encode(template.render(turns, generation_prompt=True))
    except Skip as reason:
        with suppress(Skip):
            if not (is_restated or template.has_wrapped(opening.turns[0]["content"])):
                template.render([*history[:-1], ANSWER, *messages], generation_prompt=True)
                return None
        raise UserError(f"cannot go on after the reply {messages!r:.200}: {reason}.") from None
    text = template.tokenizer.decode(ids, skip_special_tokens=True)
    return replace(opening, ids=ids, text=text, turns=turns, prefill="", typed=None)
