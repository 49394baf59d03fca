"""Tokenizing a text piece by piece, so that a conversation's history is tokenized only once."""

from typing import Any

MAX_CHARACTERS = 2**20  # tokenized at once, as the tokenizer needs 200 bytes for each
REMEMBERED = 256  # pieces


class PieceTokenizer:
    """The same ids as `tokenizer.encode`, with no special tokens added.

    A tokenizer splits a text at its added tokens before all else. So a text can be split before
    each end token, and the pieces that it has in common with earlier texts can be looked up.
    """

    def __init__(self, tokenizer: Any, end: str = "") -> None:
        self.tokenizer, self.known = tokenizer, dict[str, list[int]]()
        self.backend: Any = getattr(tokenizer, "backend_tokenizer", None)
        holders = [t for t in tokenizer.added_tokens_decoder.values() if end in t.content]
        splits = self.backend and len(holders) == 1 and not tokenizer.split_special_tokens
        # With these options, what stands before the token would affect it.
        splits = splits and not any(t.lstrip or t.single_word or t.normalized for t in holders)
        self.end = end if splits and holders[0].content == end else ""

    def __call__(self, text: str) -> list[int]:
        first, *rest = text.split(self.end) if self.end else [text]
        ids: list[int] = []
        for piece in [first, *(self.end + x for x in rest)]:
            if piece not in self.known:
                if len(self.known) == REMEMBERED:
                    self.known.clear()
                self.known[piece] = self.tokenize(piece)
            ids += self.known[piece]
        return ids

    def tokenize(self, text: str) -> list[int]:
        ids: list[int] = []
        # The backend keeps the last caller's truncation and padding, until `encode` resets them.
        is_plain = self.end and not (self.backend.truncation or self.backend.padding)
        for part in (text[at : at + MAX_CHARACTERS] for at in range(0, len(text), MAX_CHARACTERS)):
            if is_plain:  # this call skips the offsets, which take a third of the time
                ids += self.backend.encode_batch_fast([part], add_special_tokens=False)[0].ids
            else:
                ids += self.tokenizer.encode(part, add_special_tokens=False, verbose=False)
        return ids
