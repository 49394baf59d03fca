"""From sampled tokens to text. No algorithm depends on how this is done."""

import functools
from collections.abc import Callable
from typing import Any

from rlhf.attention import common_prefix

CONTEXT = 8  # tokens
BROKEN = "\ufffd"  # what a part of a character decodes to


def added_text(tokenizer: Any, before: list[int], ids: list[int], special: bool = False) -> str:
    """What `ids` add to the text of `before`, with their special tokens if `special`.

    Decoded alone, a token may lose its leading space, or be only the end of a character.
    """
    options = {"skip_special_tokens": not special, "clean_up_tokenization_spaces": False}
    for size in range(CONTEXT, CONTEXT + 4):  # a character has up to four bytes: start at its first
        context = before[-size:]
        whole = tokenizer.decode(context + ids, **options)
        if not whole.startswith(BROKEN):
            break
    return whole[common_prefix(tokenizer.decode(context, **options), whole) :]


def trim_at_stop(text: str, stops: list[str]) -> str:
    found = [text.index(stop) for stop in stops if stop in text]
    return text[: min(found)].rstrip() if found else text


@functools.lru_cache(maxsize=4)
def stop_filter(tokenizer: Any, *stops: str) -> Callable[[int], bool]:
    """Whether a token could complete a stop string. After any other, nothing need be decoded."""
    ends = tuple(stop[i:] for stop in stops for i in range(len(stop)))
    has_wide_character = not "".join(stops).isascii()

    @functools.cache
    def may_complete(token: int) -> bool:
        if BROKEN in (alone := tokenizer.decode([token])):
            return has_wide_character or any(stop[-1] in alone for stop in stops)
        piece = added_text(tokenizer, [token], [token], special=True)  # with any leading space
        return any(x.startswith(ends) or stop in x for x in (piece, alone) for stop in stops)

    return may_complete


def answer_text(
    tokenizer: Any, prompt: list[int], ids: list[int], stops: list[str]
) -> tuple[str, bool]:
    """The text before any stop string, without special tokens; and whether there was one."""
    text = added_text(tokenizer, prompt, ids)
    if any(stop in text for stop in stops):
        return trim_at_stop(text, stops), True
    raw = added_text(tokenizer, prompt, ids, special=True) if stops else ""
    if not any(stop in raw for stop in stops):
        return text, False
    text = trim_at_stop(raw, stops)  # this stop string holds a special token
    for token in ids:
        if not added_text(tokenizer, prompt, [token]):
            text = text.replace(tokenizer.convert_ids_to_tokens(token), "")
    return text, True
