"""Replaces `ddp.split`: equal work for the ranks, and common prefixes kept together."""

import functools
import math
from typing import Any

from rlhf.attention import common_prefix, spans_of
from rlhf.batch import Example, inputs_of
from rlhf.ddp import rank, world_size

KEYS_PER_TOKEN = 16  # a token's activations take about as much memory as this many keys and values


def balanced_split(
    examples: list[Example],
    max_tokens: int,
    packed: bool,
    share: bool = True,
    include_prompt: bool = False,
) -> list[list[Example]]:
    """This rank's micro-batches, at least one. If `share`, a common prefix is computed once."""
    share = share and packed

    @functools.cache
    def added(before: Example | None, example: Example) -> int:
        """The memory that it adds to a packed row, in tokens.

        A shared token is not free: attention copies its keys, and it has logits if it is scored.
        """
        previous, total = inputs_of(before)[-1] if before and share else [], 0
        for i, (shared, own) in enumerate(spans_of(inputs_of(example), previous)):
            scored = sum(example.sequences[i].is_answer[1 : shared + 1])
            scored = shared if include_prompt and i == 0 else scored
            total += own + 1 + max(scored, shared // KEYS_PER_TOKEN)
        return total

    def cost(part: list[Example]) -> int:
        """The tokens in a forward pass over these examples, including padding."""
        if packed:
            return sum(map(added, [None, *part], part))
        lengths = [len(sequence.ids) for example in part for sequence in example.sequences]
        return len(lengths) * max(lengths)

    def fits(part: list[Example]) -> bool:
        """A prompt that all share counts for at most half of the budget, as each needs it alone."""
        if (excess := cost(part) - max_tokens) <= 0 or not share:
            return excess <= 0
        prefix = common_prefix(part[0].sequences[0].ids, part[-1].sequences[0].ids)
        return excess <= prefix - max_tokens / 2

    # A prompt's answers go to one rank, unless they are so many that the loads would be uneven.
    by_prompt: dict[Any, list[Example]] = {}
    for example in examples:
        first = example.sequences[0]
        prompt = tuple(first.ids[: first.prompt_length])
        by_prompt.setdefault(prompt if share else example, []).append(example)
    most = len(examples) / (2 * world_size())
    groups = []
    for group in by_prompt.values():
        groups += [group] if len(group) <= most else [[example] for example in group]
    # From largest to smallest, each group goes to the rank with the lowest load so far.
    loads = [0] * world_size()
    own: list[Example] = []
    for group in sorted(groups, key=cost, reverse=True):
        lightest = loads.index(min(loads))
        loads[lightest] += cost(group)
        own += group if lightest == rank() else []
    if share:  # sorted, neighbours have the longest common prefixes
        own.sort(key=lambda example: example.sequences[0].ids)

    def fill(enough: float) -> list[list[Example]]:
        """A part is full once it has `enough` tokens, or the next example would not fit."""
        parts: list[list[Example]] = [[]]
        for example in own:
            last = parts[-1]
            if last and (cost(last) >= enough or not fits([*last, example])):
                parts.append([])
            parts[-1].append(example)
        return parts

    # A small last part would leave a GPU idle, so even the parts out, unless that adds one.
    fewest = fill(math.inf)
    even = fill(sum(map(cost, fewest)) / len(fewest)) if len(fewest) > 1 else fewest
    return even if len(even) <= len(fewest) else fewest
