"""What a reward model reads. Training and scoring both come through here, so they agree."""

from dataclasses import dataclass, replace

from rlhf.batch import Sequence, common_prefix
from rlhf.data.cuts import Item, prompt_length
from rlhf.data.layouts import Record
from rlhf.data.templates import Template
from rlhf.data.tokens import Encoder, Prompt, check_pair
from rlhf.data.turns import Skip, Turn


@dataclass
class RewardEncoder:
    encoder: Encoder  # with the reward model's own tokenizer, template and lengths
    form: str  # pair, text, completion or chat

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

    def as_text(self, template: Template, turns: list[Turn], answer: Turn) -> Sequence:
        """The prompt as a policy reads it and the answer as it writes it, less special tokens."""
        tokenizer, prompt, text = template.tokenizer, turns[0]["content"], answer["content"]
        if template.source != self.encoder.typed.source or len(turns) > 1:
            parts = map(template.encode, template.split(turns, answer))
            prompt, written = (tokenizer.decode(ids, skip_special_tokens=True) for ids in parts)
            text = written if answer.keys() & {"tool_calls", "reasoning_content"} else text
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
        """A sample, after its prompt as turns or as text, whichever this model reads."""
        answer = {"role": "assistant", "content": text, "prefill": prompt.prefill}
        turns = prompt.turns if self.form == "chat" else [{"role": "user", "content": prompt.text}]
        form = "strings" if len(turns) == 1 else "vicuna"
        record = Record(turns, form, [answer], prompt.tools, n_prompt=len(turns))
        record.template_kwargs = prompt.template_kwargs
        try:
            return self.read(record)
        except Skip:  # a sample cannot be skipped, so if need be the cut takes headers too
            return self.read(record, spare_headers=False)


def after_prompt(prompt: list[int], whole: list[int]) -> Sequence:
    shared = common_prefix(whole, prompt)
    return Sequence.join(whole[:shared], whole[shared:])
