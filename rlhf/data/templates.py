"""Chat templates: the named ones, and what must be learnt about any template by trying it.

A user's text only ever enters a template as data, so nothing in it is evaluated.
"""

import json
from pathlib import Path
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError

from rlhf.data.decoding import open_text
from rlhf.data.layouts import Skip, Turn
from rlhf.messages import UserError, first_line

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
USER, ANSWER = {"role": "user", "content": "Q7?"}, {"role": "assistant", "content": "A7."}


def template_source(tokenizer: Any, name: str) -> str:
    """The Jinja text of a named template or a file. ChatML's markers become tokens."""
    if name not in NAMED:
        if not Path(name).is_file():
            raise UserError(
                f"unknown template {name}. Use auto, {', '.join(NAMED)} or a Jinja file."
            )
        with open_text(Path(name)) as file:
            return file.read()
    if name == "chatml":
        tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    # apply_chat_template adds no special tokens, so the template brings the tokenizer's own BOS.
    bare = tokenizer.encode("a", add_special_tokens=False)
    adds_bos = tokenizer.encode("a")[0] == tokenizer.bos_token_id != bare[0]
    lines = (line.removeprefix(" " * 8) for line in NAMED[name].splitlines())
    return ("{{ bos_token }}" if adds_bos and not tokenizer.cls_token else "") + "\n".join(lines)


class Template:
    def __init__(self, tokenizer: Any, source: str) -> None:
        self.tokenizer, self.source = tokenizer, source
        try:
            before, whole = self.apply([USER]), self.apply([USER, ANSWER])
            prompt = self.apply([USER], cue=True)
            longer = self.apply([USER, ANSWER, USER], cue=True)
        except Skip as error:
            raise UserError(
                f"{error}, even of one question. Choose another --template_name."
            ) from None
        self.cue_length = len(self.encode(prompt[len(before) :]))

        # A turn ends with the first special token after an answer, or else with EOS.
        special = {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        special = (special | set(tokenizer.all_special_ids)) - {tokenizer.unk_token_id}
        special.add(tokenizer.eos_token_id)
        after = self.encode(whole.rpartition(ANSWER["content"])[2])
        self.end_id = next((i for i in after if i in special), tokenizer.eos_token_id)
        self.end = "" if self.end_id is None else tokenizer.convert_ids_to_tokens(self.end_id)
        between = longer.partition(ANSWER["content"])[2].partition(USER["content"])[0]
        self.ends_every_turn = self.end in between

        tool = {"type": "function", "function": {"name": "T7", "description": "", "parameters": {}}}
        self.has_system = self.shows("S7", [{"role": "system", "content": "S7"}, USER], None)
        self.has_tools = self.shows("T7", [USER], [tool])

    def encode(self, text: str) -> list[int]:
        ids = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        twice = len(ids) > 1 and ids[0] == ids[1] == self.tokenizer.bos_token_id
        return ids[1:] if twice else ids

    def apply(self, turns: list[Turn], tools: list[Any] | None = None, cue: bool = False) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                turns, tools, chat_template=self.source, add_generation_prompt=cue, tokenize=False
            )
        except TemplateSyntaxError as error:
            fault = f"line {error.lineno} of the template is not valid Jinja ({error.message})"
            raise UserError(f"{fault}. Mend it, or choose another --template_name.") from None
        except (TemplateError, TypeError, ValueError) as error:
            raise Skip(
                f"the template refuses the conversation ({first_line(error)[:100]})"
            ) from None

    def shows(self, text: str, turns: list[Turn], tools: list[Any] | None) -> bool:
        try:
            return text in self.apply(turns, tools, cue=True)
        except Skip:
            return False

    def render(self, turns: list[Turn], tools: list[Any], cue: bool) -> str:
        """`cue` adds the opening of an answer. What the template has no form for becomes text."""
        if not self.has_tools:
            turns, tools = tools_as_text(turns, tools), []
        if not self.has_system and len(turns) > 1 and turns[0]["role"] == "system":
            merged = f"{turns[0]['content']}\n\n{turns[1]['content']}"
            turns = [{"role": turns[1]["role"], "content": merged}, *turns[2:]]
        wrapped = [
            {"type": "function", "function": tool} if "function" not in tool else tool
            for tool in tools
            if isinstance(tool, dict)
        ]
        return self.apply(turns, wrapped or None, cue)

    def split(self, history: list[Turn], answer: Turn, tools: list[Any]) -> tuple[str, str]:
        """The prompt exactly as at inference, and the answer up to the token that ends it."""
        answer = answer | {"content": answer["content"].removesuffix(self.end)}
        prompt = self.render(history, tools, cue=True)
        whole = self.render([*history, answer], tools, cue=False)
        if not whole.startswith(prompt):
            raise Skip(
                "the template writes an answer after other text than it prompts with. "
                "Choose another --template_name"
            )
        text = whole[len(prompt) :]
        if self.end and self.end in text:
            text = text.rpartition(self.end)[0]
        return prompt, text + self.end


def tools_as_text(turns: list[Turn], tools: list[Any]) -> list[Turn]:
    """Definitions go in the system turn, a call is an answer, and its result is a user turn."""
    plain = []
    for turn in turns:
        if turn["role"] == "tool":
            turn = {"role": "user", "content": turn["content"]}
        elif turn.get("tool_calls"):
            calls = [
                json.dumps(call["function"], ensure_ascii=False) for call in turn["tool_calls"]
            ]
            content = "\n".join(filter(None, [turn["content"], *calls]))
            turn = {"role": "assistant", "content": content}
        plain.append(turn)
    if tools:
        system = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
        offer = "You can call these tools:\n" + json.dumps(tools, ensure_ascii=False)
        plain.insert(0, {"role": "system", "content": "\n\n".join([*system, offer])})
    return plain
