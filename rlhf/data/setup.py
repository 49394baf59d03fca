"""Choose the lengths and the template, from the flags, the model and the first rows."""

import itertools
import json
from typing import Any

from rlhf.data.layouts import Columns, Skip, recognise
from rlhf.data.named import template_source
from rlhf.data.sources import Rows
from rlhf.data.templates import Template
from rlhf.data.tokens import Encoder
from rlhf.flags.groups import ModelFlags, SamplingFlags
from rlhf.messages import UserError, notice
from rlhf.pretrained.source import Source


def fit_lengths(args: ModelFlags, limit: int, trains_on_samples: bool = False) -> None:
    """Shrink default lengths to the model's `limit`, in place; refuse those that the user gave."""
    for name in ("max_length", "max_prompt_length", "max_new_tokens"):
        if name in args.given and getattr(args, name) > limit - (name != "max_length"):
            raise UserError(
                f"--{name} {getattr(args, name)} does not fit the model's {limit} positions. "
                "Lower it."
            )
    length = args.max_length = min(args.max_length or limit, limit)
    if "max_prompt_length" not in args.given:
        args.max_prompt_length = min(args.max_prompt_length or length, length // 2)
    prompt = args.max_prompt_length or 1
    if prompt >= length:
        raise UserError(
            f"--max_prompt_length {prompt} leaves no room in --max_length {length}. "
            "Lower it, or raise that."
        )
    if not isinstance(args, SamplingFlags):
        return
    room = length if trains_on_samples else limit
    if prompt + args.max_new_tokens > room:
        if "max_new_tokens" not in args.given:
            args.max_new_tokens = room - prompt
        elif "max_prompt_length" not in args.given and args.max_new_tokens < room:
            args.max_prompt_length = room - args.max_new_tokens
            notice(f"--max_new_tokens lowers --max_prompt_length to {args.max_prompt_length}")
        else:
            raise UserError(
                f"--max_prompt_length {prompt} + --max_new_tokens {args.max_new_tokens} is more "
                f"than the {room} tokens that a sequence may have. Lower one of them."
            )
    if trains_on_samples:
        args.max_length = (args.max_prompt_length or 0) + args.max_new_tokens


def native_form(rows: Rows, columns: Columns) -> str | None:
    """The form of the first conversation among the first rows. One template serves a whole run."""
    for _, row in itertools.islice(rows.read(), 1000):
        try:
            record = recognise(columns.rename(row))
        except (Skip, UserError):  # the full pass counts or reports it, with its place
            continue
        if record.is_conversation:
            return record.form
    return None


def template_kwargs(args: ModelFlags, source: Source) -> dict[str, Any]:
    """Those that the model was trained with here, and over them those of the flag."""
    saved = source.card().get("chat_template_kwargs", {})
    try:
        return {**saved, **json.loads(args.chat_template_kwargs or "{}")}
    except (ValueError, TypeError):
        raise UserError(
            f"--chat_template_kwargs {args.chat_template_kwargs} is not a JSON object. "
            """Write it as '{"enable_thinking": false}', with the quotes."""
        ) from None


def make_encoder(
    tokenizer: Any,
    name: str,
    native: str | None,
    max_length: int,
    max_prompt_length: int,
    kwargs: dict[str, Any] | None = None,
) -> Encoder:
    if name in ("auto", "model") and tokenizer.chat_template:
        sources = tokenizer.get_chat_template(), tokenizer.get_chat_template(tools=[])
    elif name == "model":
        raise UserError("the tokenizer has no chat template. Choose another --template_name.")
    else:
        sources = template_source(tokenizer, (native or "vicuna") if name == "auto" else name), ""
    typed = Template(tokenizer, template_source(tokenizer, "none"), "", kwargs)
    chat, wrap_strings = Template(tokenizer, *sources, kwargs), name not in ("auto", "none")
    return Encoder(typed, chat, wrap_strings, max_length, max_prompt_length)
