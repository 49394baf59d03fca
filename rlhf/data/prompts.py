"""Prompts that are not training data: those of an evaluation, of `sample.py`, or of a chat."""

from collections import Counter
from typing import Any

from rlhf.data import sources
from rlhf.data.cuts import Item
from rlhf.data.layouts import Columns, Record, Skip, Turn, recognise
from rlhf.data.setup import fit_lengths, make_encoder, template_kwargs
from rlhf.data.tokens import Encoder, Prompt
from rlhf.flags.groups import ModelFlags
from rlhf.messages import UserError, notice
from rlhf.pretrained.source import Source, position_limit


def prompt_encoder(args: ModelFlags) -> Encoder:
    """One that prompts a saved model as it was trained. Fills in `args`' defaults from it."""
    source = Source.of(args)
    config, tokenizer = source.config(), source.tokenizer(args.tokenizer_name_or_path)
    usage = source.usage()
    fit_lengths(args, position_limit(config, tokenizer))
    for name, value in usage.get("sampling", {}).items():
        if not (hasattr(args, name) and args.is_chosen(name)):
            setattr(args, name, value)
    lengths = (args.max_length or 0, args.max_prompt_length or 0)
    kwargs = template_kwargs(args, source)
    encoder = make_encoder(tokenizer, args.template_name, None, *lengths, kwargs)
    if args.template_name == "auto":
        encoder.wrap_strings = usage.get("chat", bool(tokenizer.chat_template))
    return encoder


def say_how_strings_are_read(wrapped: bool, tokenizer: Any) -> None:
    """Training and `sample.py` differ by default, and a baseline must see the same prompts."""
    if wrapped:
        notice("string prompts go through the chat template, unlike with --template_name none")
    elif tokenizer.chat_template:
        notice(
            "the model has a chat template, but string prompts reach it bare, as typed. "
            "--template_name model applies the template to them."
        )


def reported(items: list[Item], encoder: Encoder) -> list[Prompt]:
    cut = f"cut to --max_prompt_length {encoder.max_prompt_length}"
    notes = Counter(note for item in items for note in sorted(item.notes) + [cut] * item.was_cut)
    for note, count in notes.items():
        notice(f"{count} of {len(items)} prompts: {note}")
    return [encoder.as_prompt(item) for item in items]


def prompt_from_turns(turns: list[Turn], encoder: Encoder) -> Prompt:
    try:
        item = encoder.last_prompt(Record(turns, "vicuna" if encoder.wrap_strings else "strings"))
    except Skip as reason:
        raise UserError(f"cannot use this prompt: {reason}.") from None
    return reported([item], encoder)[0]


def read_prompts(
    spec: str, encoder: Encoder, renames: list[str], encoding: str | None = None
) -> list[Prompt]:
    """One prompt for each row of a file or function, in order: a conversation's last."""
    columns = Columns.of(renames)
    rows = sources.from_files(spec, columns.is_known, encoding=encoding)
    items = []
    for place, row in rows.read():
        try:
            items.append(encoder.last_prompt(recognise(columns.rename(row))))
        except (Skip, UserError) as reason:
            raise UserError(f"{place} gives no prompt: {reason}. Mend it or remove it.") from None
    if not items:
        raise UserError(f"{spec} is empty. Give a file with prompts.")
    if any(item.record.form == "strings" for item in items):
        say_how_strings_are_read(encoder.wrap_strings, encoder.chat.tokenizer)
    return reported(items, encoder)
