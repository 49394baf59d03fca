"""Any chat template: what it can hold is learnt by trying it, and the rest is kept another way.

A user's text only ever enters a template as data, so nothing in it is evaluated.
"""

import copy
import datetime
import functools
import re
from contextlib import suppress
from typing import Any, Protocol

from jinja2 import TemplateError, TemplateSyntaxError

from rlhf.attention import common_prefix
from rlhf.checkers.numbers import THOUGHT
from rlhf.data import rewrites
from rlhf.data.pieces import PieceTokenizer
from rlhf.data.turns import Skip, Turn, tool_call
from rlhf.messages import UserError, first_line

# A made-up conversation, whose texts are easy to find in what a template makes of it.
USER, ANSWER = {"role": "user", "content": "Q7?"}, {"role": "assistant", "content": "A7."}
TOOL = {"name": "T7", "description": "", "parameters": {"type": "object", "properties": {}}}
# Markers that are removed after rendering: for empty reasoning, and for where a prefill ends.
NO_REASONING, SEAM = "\ue000H7", "\ue000P7"
OPEN_THOUGHT = re.compile(rf"<({THOUGHT})>(\s*)\Z")
CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
OWN_KEYS = ("role", "tool_call_id", "instruction", "input", "train")  # shape a turn, add no text


def holds(text: str, part: str) -> bool:
    """Whether `part` came out in `text`, though perhaps trimmed, escaped or parted at a thought."""
    at = 0
    for piece in [] if part in text else re.split(r'</?think>|[\n\r\t"\\]', part):
        if (at := text.find(piece.strip(), at)) < 0:
            return False
    return True


@functools.cache
def dated(source: str, date: str | None) -> str:
    """The template with this date in place of the clock, which would change a resumed run."""
    if not date:
        return source
    day = datetime.date.fromisoformat(date)
    return CLOCK.sub(lambda call: repr(day.strftime(call[2])), source)


class Row(Protocol):
    tools: list[Any]
    template_kwargs: dict[str, Any]


class Template:
    def __init__(
        self, tokenizer: Any, source: str, tool_source: str, kwargs: Any, date: str | None = None
    ) -> None:
        """`tool_source` serves rows that define tools; `kwargs` are the template's variables."""
        self.tokenizer, self.kwargs = tokenizer, dict(kwargs or {})
        self.source, self.tool_source = source, tool_source or source
        self.date, self.pieces = date, PieceTokenizer(tokenizer)
        self.tools: list[Any] = []  # of the current row
        self.written: list[str] = []  # every text made of that row

        def probe(*turns: Turn, tools: list[Any] | None = None) -> str:
            with suppress(Skip):
                return self.apply(list(turns), tools or [], turns[-1] is USER)
            return ""

        def probe_calls(*ids: str) -> str:
            calls = [tool_call({"id": i, "name": "C7", "arguments": {"a": "C7"}}) for i in ids]
            return probe(USER, ANSWER | {"content": "", "tool_calls": calls}, tools=[TOOL])

        self.takes_parts = False  # try plain strings first; vision models want a list of parts
        self.takes_parts = "Q7?" not in probe(USER)
        self.has_system = "S7" in probe({"role": "system", "content": "S7"}, USER)
        self.has_tools, call = "T7" in probe(USER, tools=[TOOL]), probe_calls("call00001")
        self.has_calls, self.takes_any_id = "C7" in call, "C7" in probe_calls("1")
        two_calls = probe_calls("call00001", "call00002")
        self.has_parallel_calls = two_calls.count("C7") > call.count("C7")
        try:
            whole = self.apply([USER, ANSWER], [], False)
            longer = self.apply([USER, ANSWER, USER], [], True)
        except Skip as error:
            remedy = "Choose another --template_name."
            raise UserError(f"{error}, even of one question. {remedy}") from None

        special = {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        special = (special | set(tokenizer.all_special_ids)) - {tokenizer.unk_token_id}
        special.add(tokenizer.eos_token_id)

        def special_between(text: str, start: str, end: str = "\0") -> list[str]:
            ids = self.encode(text.partition(start)[2].partition(end)[0])
            return tokenizer.convert_ids_to_tokens([i for i in ids if i in special])

        # An answer ends with the first special token after it that never stands inside one, or EOS.
        inside = special_between(probe(USER, ANSWER | {"reasoning_content": "H7"}), "H7", "A7.")
        after = [token for token in special_between(whole, "A7.") if token not in inside]
        self.end: str = after[0] if after else tokenizer.eos_token or ""
        self.pieces = PieceTokenizer(tokenizer, self.end)
        closing = special_between(call, "C7") if after and self.has_tools else []
        self.call_end = closing[-1] if closing and self.end not in closing else self.end
        # In a transcript, such as hh, only the last answer has an end token.
        self.is_transcript = bool(after) and not special_between(longer, "A7.", "Q7?")

        # By these we know a prompt that has been through this template: the marker that opens a
        # conversation, and the line that cues the answer.
        asked = probe(USER).partition("Q7?")
        opening = [x for x in special_between(f"\1{asked[0]}", "\1") if x != tokenizer.bos_token]
        self.opening = opening[0] if opening else ""
        lines = asked[2].rpartition(self.end)[2] if self.end else asked[2]
        self.cue = lines.strip().partition("\n")[0]
        self.cue_is_special = bool(special_between(f"\1{self.cue}", "\1"))
        between = longer.partition("A7.")[2].partition("Q7?")[0].removeprefix(self.end)
        header = between.strip().rpartition("\n")[2]  # as "<|im_start|>user" or "USER:"
        self.user_header = header.removeprefix(tokenizer.bos_token or "")
        self.generation_prompt = lines.strip()

    @functools.cached_property
    def answer_indent(self) -> str:
        """The whitespace that this template puts before every answer, and so the model writes."""
        before = copy.copy(self).split([USER], ANSWER)[1].partition("A7.")[0]
        return before if before.isspace() else ""

    def has_cue(self, prompt: str) -> bool:
        found = self.cue in prompt if self.cue_is_special else prompt.rstrip().endswith(self.cue)
        return bool(self.cue) and found

    def has_wrapped(self, prompt: str) -> bool:
        """Whether a prompt is this template's output already, and does not just quote a marker."""
        text = prompt.removeprefix(self.tokenizer.bos_token or "").strip()
        opens = bool(self.opening) and text.startswith(self.opening)
        is_framed = opens or text.endswith((self.cue, self.generation_prompt))
        if self.has_cue(text) and is_framed and self.user_header in text.rpartition(self.cue)[0]:
            return True
        if opens:
            raise Skip(
                f"the prompt starts with a marker of the template, but is not a user's turn and "
                f"then {self.cue!r}. Complete it, or remove the marker"
            )
        return False

    def ending_like(self, chat: "Template") -> "Template":
        """Of the template that adds nothing: a copy whose answers end as those of `chat` do."""
        template = copy.copy(self)
        template.source = template.tool_source = self.source.replace("{{ eos_token }}", "")
        template.end = template.call_end = chat.end
        return template

    def for_row(self, record: Row) -> "Template":
        template = copy.copy(self)
        template.tools, template.written = record.tools, []
        template.kwargs = self.kwargs | record.template_kwargs
        return template

    def encode(self, text: str) -> list[int]:
        ids = self.pieces(text)
        twice = len(ids) > 1 and ids[0] == ids[1] == self.tokenizer.bos_token_id
        return ids[1:] if twice else ids

    def apply(self, turns: list[Turn], tools: list[Any], generation_prompt: bool) -> str:
        messages = [dict(turn) for turn in turns]
        for message in messages:
            if reasoning := message.get("reasoning_content"):  # templates differ in its name
                message |= {"thinking": reasoning, "reasoning": reasoning}
            if self.takes_parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
        tools = [t if "function" in t else {"type": "function", "function": t} for t in tools]
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools or None,
                chat_template=dated(self.tool_source if tools else self.source, self.date),
                add_generation_prompt=generation_prompt,
                tokenize=False,
                **self.kwargs,
            )
        except TemplateSyntaxError as error:
            fault = f"line {error.lineno} of the template is not valid Jinja ({error.message})"
            raise UserError(f"{fault}. Fix it, or choose another --template_name.") from None
        except (TemplateError, TypeError, ValueError) as error:
            raise Skip(f"the template refuses the row ({first_line(error)[:100]})") from None

    def render(self, turns: list[Turn], generation_prompt: bool) -> str:
        """`apply`, after rewriting whatever this template would refuse or leave out."""
        turns, tools = [rewrites.prefilled(turn) for turn in turns], self.tools
        has_tools = self.has_tools and (tools or self.tool_source == self.source)
        if not (has_tools and all(isinstance(tool, dict) for tool in tools)):
            turns, tools = rewrites.tools_as_text(turns, tools), []
        elif not self.has_calls:
            turns = rewrites.calls_as_text(turns)
        elif not self.has_parallel_calls and any(len(t.get("tool_calls", [])) > 1 for t in turns):
            raise Skip("the template takes only one tool call in a turn")
        elif "tool_call_id" in self.tool_source:
            turns = rewrites.with_call_ids(turns, renumber=not self.takes_any_id)
        system = [turn for turn in turns if turn["role"] == "system"]
        if self.has_system or not system:
            with suppress(Skip):  # if the plainer shape below is refused too, that is reported
                text = self.apply(turns, tools, generation_prompt)
                if system in ([], turns[:1]) or all(holds(text, t["content"]) for t in system):
                    return text
        return self.apply(rewrites.alternating(turns, self.has_system), tools, generation_prompt)

    def prompt(self, history: list[Turn], answer: Turn) -> str:
        """What the model reads before `answer`: the generation prompt, and any prefill."""
        if not answer.get("prefill"):
            self.written.append(self.render(history, True))
            return self.written[-1]
        is_thinking = answer["prefill"].count("<think>") > answer["prefill"].count("</think>")
        return self.split(history, answer | {"content": "</think>" * is_thinking})[0]

    def split(self, history: list[Turn], answer: Turn) -> tuple[str, str]:
        """The prompt exactly as at inference, and the answer up to a token that stops sampling."""
        prompt, prefill = self.render(history, True), answer.get("prefill")
        content = answer["content"]
        if self.end and content.rstrip().endswith(self.end):  # it was templated already
            content = content.rstrip().removesuffix(self.end)
        content = (prefill + SEAM if prefill else "") + content
        text = self.continuation(prompt, history, answer | {"content": content, "prefill": ""})
        end = self.call_end if "tool_calls" in answer and self.end not in text else self.end
        text = (text.rpartition(end)[0] if end and end in text else text) + end
        if prefill:
            start, seam, text = text.partition(SEAM)
            if not seam:
                raise Skip("the template leaves out the start of the answer that the prompt gives")
            prompt += start
        self.written.append(prompt + text)
        return prompt, text

    def continuation(self, prompt: str, history: list[Turn], answer: Turn) -> str:
        """What the model would write after `prompt` to give `answer`."""
        opened, content = OPEN_THOUGHT.search(prompt[-40:]), answer["content"]
        reasoning, thought = answer.get("reasoning_content", ""), ""
        if not reasoning and (opened or content.lstrip().startswith("<think>")):
            thought = "".join(re.findall(r"(?s)\A.*?</think>\s*", content))  # as it was typed
            reasoning = thought.strip().removeprefix("<think>").removesuffix("</think>").strip()
        plain = {key: value for key, value in answer.items() if key != "reasoning_content"}
        plain["content"] = content[len(thought) :]

        # Ask the template: with the answer as it is, then with its reasoning set apart. If it
        # writes the history otherwise once an answer follows, ask after a stand-in question.
        for turns in (history, [USER]):
            before = prompt if turns is history else self.render(turns, True)
            for form in (answer, plain | {"reasoning_content": reasoning or NO_REASONING}):
                whole = self.render([*turns, form], False)
                text = whole[len(before) :]
                thinks_twice = thought and text.count("</think>") > content.count("</think>")
                if whole.startswith(before) and holds(text, reasoning) and not thinks_twice:
                    return text.replace(NO_REASONING, "")

        # It has no place for the reasoning, or its finished answers lack the generation prompt.
        whole = self.render([USER, plain], False)
        if not whole.startswith(before):
            before = self.render([USER, ANSWER], False).partition("A7.")[0]
        text = whole[common_prefix(whole, before) :]
        if opened:
            tag, space = opened.groups()
            typed = thought.lstrip().removeprefix("<think>").removeprefix(space)
            return (typed or f"{reasoning}{space}</{tag}>{space}{space}") + text
        return text if prompt.rstrip().endswith("</think>") else thought + text

    def left_out(self, turns: list[Turn], text: str = "") -> set[str]:
        """Lines for the report, on whatever these turns hold that did not come out."""
        text, source = text or "\n".join(self.written), self.source + self.tool_source
        notes = {f"the template does not read {name}" for name in self.kwargs if name not in source}
        for role, key, value in ((t["role"], *item) for t in turns for item in t.items()):
            if key in ("content", "prefill", "reasoning_content"):
                if not holds(text, value):
                    what = "reasoning" if "reason" in key or "</think>" in value else "text"
                    notes.add(f"the template has no place for some {role} {what}")
            elif key == "tool_calls":
                calls = [call["function"] for call in value]
                said = [x for call in calls for x in (call["name"], *call["arguments"].values())]
                if not all(holds(text, x) for x in said if isinstance(x, str)):
                    notes.add("the template has no place for some tool call")
            elif key not in OWN_KEYS and (role, key) != ("tool", "name"):
                is_read = key in source and (not isinstance(value, str) or holds(text, value))
                notes |= set() if is_read else {f"the template does not read the message key {key}"}
        return {f"{note}. See --template_name and --chat_template_kwargs" for note in notes}
