"""The templates that `--template_name` can name."""

from pathlib import Path
from typing import Any

from rlhf.data.formats import find_encoding, open_text
from rlhf.messages import UserError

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
        {%- for m in messages if m.role != 'system' or m is not sameas messages[0] %}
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


def template_source(tokenizer: Any, name: str) -> str:
    """The Jinja text of a named template or a file. ChatML's markers become tokens."""
    if name not in NAMED:
        if not Path(name).is_file():
            names = ", ".join(["auto", "model", *NAMED])
            raise UserError(f"unknown template {name}. Use {names} or a Jinja file.")
        with open_text(Path(name), find_encoding(Path(name))) as file:
            return file.read()
    if name == "chatml":
        tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    # apply_chat_template adds no special tokens, so the template brings the tokenizer's own BOS.
    bare = tokenizer.encode("a", add_special_tokens=False)
    adds_bos = tokenizer.encode("a")[0] == tokenizer.bos_token_id != bare[0]
    lines = (line.removeprefix(" " * 8) for line in NAMED[name].splitlines())
    return ("{{ bos_token }}" if adds_bos and not tokenizer.cls_token else "") + "\n".join(lines)
