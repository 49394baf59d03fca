"""Choose the template, from the flags, the model and the first rows."""

import itertools
import json
from pathlib import Path
from typing import Any

from rlhf.data.columns import Columns
from rlhf.data.formats import open_text, reading
from rlhf.data.layouts import Skip
from rlhf.data.sources import Rows
from rlhf.data.templates import Template
from rlhf.data.tokens import Encoder
from rlhf.flags.groups import ModelFlags
from rlhf.messages import UserError
from rlhf.pretrained.source import Source

# The templates that `--template_name` can name.
NAMED = {
    "none": r"""
        {%- for m in messages %}{{ m.content }}
            {%- if m.role == 'assistant' %}{{ eos_token }}{% endif %}
        {%- endfor %}""",
    "alpaca": r"""
        {%- if messages[0].role == 'system' %}{{ messages[0].content }}
        {%- else %}{{ 'Below is an instruction that describes a task' }}
            {%- if messages[0].input %}{{ ', paired with an input that provides further context' }}
            {%- endif %}{{ '. Write a response that appropriately completes the request.' }}
        {%- endif %}
        {%- for m in (messages[1:] if messages[0].role == 'system' else messages) %}
            {%- if m.role == 'assistant' %}{{ '\n\n### Response:\n' }}{{ m.content }}{{ eos_token }}
            {%- elif m.input %}
                {{- '\n\n### Instruction:\n' }}{{ m.instruction }}
                {{- '\n\n### Input:\n' }}{{ m.input }}
            {%- else %}{{ '\n\n### Instruction:\n' }}{{ m.content }}
            {%- endif %}
        {%- endfor %}
        {%- if add_generation_prompt %}{{ '\n\n### Response:\n' }}{% endif %}""",
    "vicuna": r"""
        {%- if messages[0].role != 'system' %}
            {{- 'A chat between a curious user and an artificial intelligence assistant. ' }}
            {{- 'The assistant gives helpful, detailed, and polite answers to the ' }}
            {{- "user's questions." }}{{ eos_token }}
        {%- endif %}
        {%- for m in messages %}
            {%- if m.role == 'system' %}{{ m.content }}{{ eos_token }}
            {%- elif m.role == 'assistant' %}{{ 'ASSISTANT: ' }}{{ m.content }}{{ eos_token }}
            {%- else %}{{ 'USER: ' }}{{ m.content }}{{ ' ' }}
            {%- endif %}
        {%- endfor %}
        {%- if add_generation_prompt %}{{ 'ASSISTANT:' }}{% endif %}""",
    "hh": r"""
        {%- for m in messages %}
            {%- if m.role == 'assistant' %}{{ '\n\nAssistant: ' }}
            {%- elif m.role != 'system' %}{{ '\n\nHuman: ' }}
            {%- endif %}{{ m.content }}
        {%- endfor %}
        {%- if add_generation_prompt %}{{ '\n\nAssistant:' }}
        {%- elif messages[-1].role == 'assistant' %}{{ eos_token }}
        {%- endif %}""",
    "zephyr": r"""
        {%- for m in messages %}{{ '<|' + m.role + '|>\n' }}{{ m.content }}{{ eos_token }}{{ '\n' }}
        {%- endfor %}
        {%- if add_generation_prompt %}{{ '<|assistant|>\n' }}{% endif %}""",
    "chatml": r"""
        {%- for m in messages %}
            {{- '<|im_start|>' + m.role + '\n' }}{{ m.content }}{{ '<|im_end|>\n' }}
        {%- endfor %}
        {%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}""",
}


def template_source(tokenizer: Any, name: str, encoding: str | None = None) -> str:
    """The Jinja text of a named template or a file. ChatML's markers become tokens."""
    if name not in NAMED:
        if not Path(name).is_file():
            names = ", ".join(["auto", "model", *NAMED])
            raise UserError(f"unknown template {name}. Use {names} or a Jinja file.")
        with reading(Path(name)), open_text(Path(name), encoding) as file:
            return file.read()
    if name == "chatml":
        tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    # apply_chat_template adds no special tokens, so the template brings the tokenizer's own BOS.
    bare = tokenizer.encode("a", add_special_tokens=False)
    adds_bos = tokenizer.encode("a")[0] == tokenizer.bos_token_id != bare[0]
    lines = (line.removeprefix(" " * 8) for line in NAMED[name].splitlines())
    return ("{{ bos_token }}" if adds_bos and not tokenizer.cls_token else "") + "\n".join(lines)


def native_form(rows: Rows, columns: Columns) -> str | None:
    """The form of the first conversation among the first rows. One template serves a whole run."""
    for _, row in itertools.islice(rows.read(), 1000):
        try:
            record = columns.record_of(row)
        except (Skip, UserError):  # the full pass counts or reports it, with its place
            continue
        if record.is_conversation:
            return record.form
    return None


def template_kwargs(args: ModelFlags, source: Source) -> dict[str, Any]:
    """Those that the model was trained with here, and over them those of the flag."""
    saved = source.usage().get("chat_template_kwargs", {})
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
    date: str | None = None,
    encoding: str | None = None,
) -> Encoder:
    if name in ("auto", "model") and tokenizer.chat_template:
        sources = tokenizer.get_chat_template(), tokenizer.get_chat_template(tools=[])
    elif name == "model":
        raise UserError("the tokenizer has no chat template. Choose another --template_name.")
    else:
        chosen = (native or "vicuna") if name == "auto" else name
        sources = template_source(tokenizer, chosen, encoding), ""
    typed = Template(tokenizer, template_source(tokenizer, "none"), "", kwargs)
    chat, wrap_strings = Template(tokenizer, *sources, kwargs, date), name not in ("auto", "none")
    return Encoder(typed, chat, wrap_strings, max_length, max_prompt_length)


def wraps_strings(usage: dict[str, Any], default: bool) -> bool:
    """Whether a model's string prompts went through a chat template in the run that trained it."""
    return usage.get("wrap_strings", usage.get("chat", default))


def policy_encoder(
    args: ModelFlags, tokenizer: Any, native: str | None, max_prompt_length: int
) -> Encoder:
    """The one rule for training and sampling: string prompts go through the model's chat template,
    unless it has none, or was trained here without it."""
    source = Source.of(args)
    lengths, kwargs = (args.max_length or 0, max_prompt_length), template_kwargs(args, source)
    encoder = make_encoder(
        tokenizer, args.template_name, native, *lengths, kwargs, args.template_date, args.encoding
    )
    end_ids = [i for i in source.end_ids() if i in tokenizer.added_tokens_decoder]
    encoder.stop_tokens = tokenizer.convert_ids_to_tokens(end_ids)
    if args.template_name == "auto":
        encoder.wrap_strings = wraps_strings(source.usage(), bool(tokenizer.chat_template))
        encoder.wrap_strings |= bool(args.reply_fn)  # a conversation is a chat
    return encoder
