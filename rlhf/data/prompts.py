"""Prompts that are not training data: those of an evaluation, of `sample.py`, or of a chat."""

from collections import Counter

from rlhf.data import sources
from rlhf.data.columns import Columns
from rlhf.data.cuts import Item
from rlhf.data.layouts import Record, Skip, Turn
from rlhf.data.settings import fill_in, prompt_room
from rlhf.data.setup import policy_encoder
from rlhf.data.store import CONVERT
from rlhf.data.tokens import Encoder, Prompt
from rlhf.flags.base import RowSource
from rlhf.flags.groups import ModelFlags
from rlhf.messages import UserError, notice


def prompt_encoder(args: ModelFlags) -> Encoder:
    """An encoder that prompts the model as it was trained. It fills in unresolved flags."""
    fill_in(args)
    tokenizer, room = args.source.own_tokenizer.tokenizer, prompt_room(args, args.source.positions)
    return policy_encoder(args, tokenizer, None, room)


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
    spec: RowSource,
    encoder: Encoder,
    renames: list[str],
    encoding: str | None = None,
    used: frozenset[str] = frozenset(),
) -> list[Prompt]:
    """One prompt for each row of a file or function, in order: a conversation's last."""
    columns = Columns.of(renames)
    rows = sources.from_files(spec, columns.is_known, encoding=encoding)
    return prompts_in(rows, encoder, columns, used)


def prompts_in(
    rows: sources.Rows, encoder: Encoder, columns: Columns, used: frozenset[str]
) -> list[Prompt]:
    """A notice names each column that is neither in the prompt nor among those `used`."""
    items = []
    for place, row in rows.read():
        try:
            record = columns.record_of(row)
            items.append(encoder.last_prompt(record))
        except (Skip, UserError) as reason:
            raise UserError(
                f"{place} gives no prompt: {reason}. Fix it or remove it. {CONVERT}"
            ) from None
        items[-1].notes |= {f"unused: {x}" for x in columns.unused(row, record, "", used)}
    if not items:
        raise UserError(f"{rows.name} is empty. Give a file with prompts.")
    return reported(items, encoder)


def prompts_to_sample(spec: RowSource, encoder: Encoder, args: ModelFlags) -> list[Prompt]:
    """`read_prompts`, where the file is all that the flags' renames and rewards can refer to."""
    columns = Columns.of(args.rename_columns)
    rows = sources.from_files(spec, columns.is_known, encoding=args.encoding)
    columns.check_found(row for _, row in rows.read())
    return prompts_in(rows, encoder, columns, sources.named_by_functions(args))
