"""What a reward model reads. Training and scoring both come through here, so they agree."""

from dataclasses import dataclass

from rlhf.batch import Example, Sequence, common_prefix
from rlhf.data.layouts import Record, Turn
from rlhf.data.tokens import Encoder, Item, Prompt, as_turns, check_pair, cut, newest_exchanges


@dataclass
class RewardEncoder:
    encoder: Encoder  # with the reward model's own tokenizer, template and lengths
    form: str  # pair, text, completion or chat

    def ids(self, turns: list[Turn], prompt: str, answer: Turn | None) -> list[int]:
        """The ids that plain transformers would give; with no answer, those of the prompt alone."""
        chat, text = self.encoder.chat, answer["content"] if answer else ""
        tokenizer = chat.tokenizer
        if self.form == "chat":
            turns = [*turns, answer | {"content": text.strip()}] if answer else turns
            rendered = chat.render(turns, [], cue=not answer)
            if tokenizer.cls_token:  # an encoder adds its own marks round the text
                return tokenizer.encode(rendered, verbose=False)
            return chat.encode(rendered)
        segments = {"pair": [prompt, text], "text": [prompt + text], "completion": [text]}
        return tokenizer.encode(*segments[self.form], verbose=False) or [tokenizer.eos_token_id]

    def encode(self, turns: list[Turn], prompt: str, answers: list[Turn]) -> tuple[Example, bool]:
        encoder, tokenizer = self.encoder, self.encoder.chat.tokenizer

        def build(kept: list[Turn]) -> list[Sequence]:
            whole = [self.ids(kept, prompt, answer) for answer in answers]
            alone = self.ids(kept, prompt, None)
            shared = min(common_prefix(ids, alone) for ids in whole)
            return [Sequence.join(ids[:shared], ids[shared:]) for ids in whole]

        kept = turns
        whole: list[Sequence] = []
        if self.form == "chat":
            turns = as_turns(turns[0]) if len(turns) == 1 else turns
            kept, whole = newest_exchanges(turns, build, encoder.max_length)
        whole = whole or build(turns)
        head = int(whole[0].ids[0] in (tokenizer.bos_token_id, tokenizer.cls_token_id))
        sequences = cut(whole, encoder.max_length, encoder.max_prompt_length, head, 0)
        for short, long in zip(sequences, whole, strict=True):
            if tokenizer.cls_token:  # an encoder expects its closing separator
                short.ids[-1] = long.ids[-1]
        return Example(sequences), len(kept) < len(turns) or sequences is not whole

    def completion(self, prompt: Prompt, text: str) -> Example:
        return self.encode(prompt.turns, prompt.text, [{"role": "assistant", "content": text}])[0]

    def pairs(self, record: Record) -> list[Item]:
        check_pair(record)
        template, turns = self.encoder.prepare(record)
        prompt = turns[0]["content"]
        if template is self.encoder.chat and self.form != "chat":  # as a policy's prompt would read
            ids = template.encode(template.render(turns, record.tools, cue=True))
            prompt = template.tokenizer.decode(ids, skip_special_tokens=True)
        example, was_cut = self.encode(turns, prompt, record.pair)
        return [Item(example, record, was_cut)]
