"""What a reward model reads. Training and scoring both come through here, so they agree."""

from dataclasses import dataclass, replace
from typing import Any

from rlhf.attention import common_prefix
from rlhf.batch import Sequence
from rlhf.data.cuts import Item, prompt_length
from rlhf.data.layouts import Record
from rlhf.data.setup import make_encoder, wraps_strings
from rlhf.data.templates import Template
from rlhf.data.tokens import Encoder, Prompt, check_pair
from rlhf.data.turns import Skip, Turn
from rlhf.flags.groups import ModelFlags


def default_form(tokenizer: Any, usage: dict[str, Any], is_chat: bool) -> str:
    """The form that the model was trained on here, if any. Only an encoder has two segments."""
    plain = "pair" if tokenizer.cls_token else "text"
    return usage.get("reward_input") or ("chat" if is_chat else plain)


@dataclass
class RewardEncoder:
    encoder: Encoder  # with the reward model's own tokenizer, template and lengths
    form: str  # pair, text, completion or chat
    knows_chats: bool = True  # false if it was trained on string prompts alone, with no template

    def usage(self, args: ModelFlags, has_strings: bool) -> dict[str, Any]:
        """What a result must store, so that `for_scoring` reads text as this does."""
        usage: dict[str, Any] = {"reward_input": self.form}
        usage["wrap_strings"] = self.encoder.wrap_strings or not has_strings or self.form == "chat"
        usage["max_prompt_length"] = self.encoder.max_prompt_length
        if args.template_name == "none":
            usage |= {"template_name": "none", "wrap_strings": False}
        if "strftime_now" in self.encoder.chat.source:
            usage["template_date"] = args.template_date
        return usage

    @staticmethod
    def for_scoring(
        args: ModelFlags, tokenizer: Any, usage: dict[str, Any], form: str, limit: int
    ) -> "RewardEncoder":
        """A model with no template reads a longer conversation as a Human/Assistant transcript."""
        encoder = make_encoder(
            tokenizer,
            usage.get("template_name", "auto"),
            "hh",
            limit,
            min(usage.get("max_prompt_length", limit // 2), limit - 1),
            usage.get("chat_template_kwargs"),
            usage.get("template_date", args.template_date),
        )
        encoder.wrap_strings = wraps_strings(usage, False)
        return RewardEncoder(encoder, form, knows_chats=usage.get("chat", False))

    def as_chat(self, template: Template, turns: list[Turn], answer: Turn) -> Sequence:
        """The ids that plain transformers would give, unless they lack text that a policy sees."""
        said = (answer.get("prefill", "") + answer["content"]).strip()
        whole = [*turns, answer | {"content": said, "prefill": ""}]
        text = template.render(whole, False)
        if lost := template.left_out(whole, text):
            as_policy = "".join(template.split(turns, whole[-1]))
            text = as_policy if template.left_out(whole, as_policy) < lost else text
        template.written.append(text)
        # An encoder adds its own marks round the text.
        encode = template.tokenizer.encode if template.tokenizer.cls_token else template.encode
        return after_prompt(encode(template.render(turns, True)), encode(text))

    def unprefilled(self, answer: Turn) -> Turn:
        """As in a sample, a prefill is the start of the answer."""
        return answer | {"content": answer.get("prefill", "") + answer["content"], "prefill": ""}

    def without_bos(self, tokenizer: Any, prompt: str) -> str:
        adds_one = tokenizer.encode("")[:1] == [tokenizer.bos_token_id]
        return prompt.removeprefix(tokenizer.bos_token) if adds_one else prompt

    def as_text(self, template: Template, turns: list[Turn], answer: Turn) -> Sequence:
        """The prompt, in this model's own template if it has one, and the answer, as plain text."""
        answer = self.unprefilled(answer)
        tokenizer, prompt, text = template.tokenizer, turns[0]["content"], answer["content"]
        if template.source != self.encoder.typed.source or len(turns) > 1:
            parts = map(template.encode, template.split(turns, answer))
            prompt, written = (tokenizer.decode(ids, skip_special_tokens=True) for ids in parts)
            text = written if answer.keys() & {"tool_calls", "reasoning_content"} else text
        prompt = self.without_bos(tokenizer, prompt)
        template.written.append(prompt + text)

        def encode(text: str) -> list[int]:
            segments = {"pair": [prompt, text], "text": [prompt + text], "completion": [text]}
            return tokenizer.encode(*segments[self.form], verbose=False) or [tokenizer.eos_token_id]

        return after_prompt(encode(""), encode(text))

    def read(self, record: Record, spare_headers: bool = True) -> Item:
        is_chat, tokenizer = self.form == "chat", self.encoder.chat.tokenizer
        encoder = replace(self.encoder, wrap_strings=self.encoder.wrap_strings or is_chat)
        cutter, prompt, _ = encoder.prepare(record)
        cutter.spares_headers &= spare_headers
        item = cutter.fit_answers(prompt, record.pair, self.as_chat if is_chat else self.as_text)
        shared = prompt_length(item.example.sequences)
        for sequence in item.example.sequences:
            sequence.is_answer = [i >= shared for i in range(len(sequence.ids))]
            if tokenizer.cls_token:  # a cut must leave an encoder its closing separator
                sequence.ids[-1] = tokenizer.encode("")[-1]
        return item

    def pairs(self, record: Record) -> list[Item]:
        check_pair(record)
        return [self.encoder.check_sides_differ(self.read(record))]

    def completion(self, prompt: Prompt, text: str) -> Item:
        """A sample, read as a training row with the same prompt and this answer would be."""
        text = text.removeprefix(prompt.answer_indent)
        answer = {"role": "assistant", "content": text}
        is_one_question = len(prompt.turns) == 1 and not prompt.tools
        if prompt.typed is not None or (is_one_question and not self.knows_chats):
            turns, form = [{"role": "user", "content": prompt.question}], "strings"
        else:
            turns, form = prompt.turns, "vicuna"
        record = Record(turns, form, [answer], prompt.tools, n_prompt=len(turns))
        record.template_kwargs = prompt.template_kwargs
        try:
            return self.read(record)
        except Skip:  # a sample cannot be skipped, so if need be the cut takes headers too
            return self.read(record, spare_headers=False)


def after_prompt(prompt: list[int], whole: list[int]) -> Sequence:
    shared = common_prefix(whole, prompt)
    return Sequence.join(whole[:shared], whole[shared:])
