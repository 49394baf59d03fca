"""The rows of rollouts.jsonl, and the notice that a run's rewards teach it nothing."""

from collections import defaultdict, deque
from functools import partial
from itertools import accumulate, groupby, pairwise
from typing import Any

from torch import Tensor

from rlhf.attention import common_prefix
from rlhf.batch import Example
from rlhf.messages import UserError, notice
from rlhf.run.samples import Sample
from rlhf.text import BROKEN, added_text

STALLS = {3: 1.0, 10: 0.8}  # a run has stalled if, over so many steps, this share of groups tie
LONGEST_COLUMN = 2000  # characters


def token_pieces(tokenizer: Any, before: list[int], ids: list[int]) -> list[str]:
    """Each token's text. A character that spans tokens goes to the last of them."""
    pieces: list[str] = []
    for end in range(1, len(ids) + 1):
        start = len(pieces)
        decode = partial(added_text, tokenizer, before + ids[:start], special=True)
        text = decode(ids[start:end])
        if text.endswith(BROKEN) and end < len(ids):  # the next token may complete a character
            continue
        cuts = [common_prefix(decode(ids[start:i]), text) for i in range(start, end)] + [len(text)]
        pieces += [text[a:b] for a, b in pairwise(accumulate(cuts, max))]
    return pieces


def shown_tokens(tokenizer: Any, example: Example) -> tuple[list[str], list[bool]]:
    """The tokens after the prompt, and which were sampled. A rewritten history shows as a gap."""
    tokens, is_answer = [], []
    for sequence in example.sequences:
        start = sequence.prompt_length
        tokens += [" … "] * sequence.continues
        tokens += token_pieces(tokenizer, sequence.ids[:start], sequence.ids[start:])
        is_answer += [False] * sequence.continues + sequence.is_answer[start:]
    return tokens, is_answer


def brief(column: Any) -> Any:
    """A column may hold a whole document or image, which would be logged again and again."""
    text = str(column)
    return column if len(text) <= LONGEST_COLUMN else f"{text[:LONGEST_COLUMN]}…"


def rollout_rows(
    tokenizer: Any,
    samples: list[Sample],
    scores: list[Any],
    examples: list[Example],
    per_token: dict[str, Tensor],
    limit: int,
) -> list[dict[str, Any]]:
    """A row for `limit` samples with each set of tags: two answers to each of the first prompts."""
    lengths = [example.n_answer_tokens for example in examples]
    for name, x in per_token.items():
        if x.shape != (sum(lengths),):
            raise UserError(
                f"run.log_rollouts got {name} of shape {list(x.shape)}. Give one value for each "
                f"of the {sum(lengths)} answer tokens, in a flat tensor."
            )
    parts = {name: x.split(lengths) for name, x in per_token.items()} if samples else {}
    neighbours = groupby(samples, lambda sample: sample.prompt.turns or sample.prompt.text)
    places = [place for _, group in neighbours for place, _ in enumerate(group)]
    rows, chosen = [], defaultdict(list)
    for i in sorted(range(len(samples)), key=lambda i: places[i] // 2):
        chosen[str(samples[i].tags)].append(i)
    for i in sorted(i for indices in chosen.values() for i in indices[:limit]):
        sample, score, example = samples[i], scores[i], examples[i]
        tokens, is_answer = shown_tokens(tokenizer, example)
        prompt, completion, first = sample.prompt.text, sample.text, example.sequences[0]
        if first.prompt_length < len(sample.prompt.ids):  # the rollout began at an earlier turn
            prompt = tokenizer.decode(first.ids[: first.prompt_length], skip_special_tokens=True)
            completion = sample.prompt.text.removeprefix(prompt) + completion
        values = {}
        for name in parts:  # six digits keep the file small, and a tool's tokens have no value
            numbers = (float(f"{x:.6g}") for x in parts[name][i].tolist())
            values[name] = [next(numbers) if own else None for own in is_answer]
        row = {"prompt": prompt, "completion": completion, "reward": score}
        row |= {"reward_parts": sample.reward_parts} | sample.tags
        row |= {"kl": parts["kl"][i].sum().item()} if "kl" in parts else {}
        row["ended"] = sample.completion.ended
        row["columns"] = {name: brief(x) for name, x in sample.prompt.columns.items()}
        row["tokens"] = tokens
        row["per_token"] = values
        rows.append(row)
    return rows


class SignalWatch:
    """Says, once each, that rewards do not differ and so teach nothing, or answers are cut off."""

    def __init__(self) -> None:
        self.said = self.said_cut_off = False
        self.steps: deque[list[list[Any]]] = deque(maxlen=max(STALLS))  # the groups of each
        self.previous: list[Any] = []

    def see(
        self, scores: list[Any], group_size: int | None, ended: list[bool] | None = None
    ) -> dict[str, float]:
        """Takes one step's rollouts, and returns metrics of them."""
        metrics = {"env/cut_off": ended.count(False) / len(ended)} if ended else {}
        if (share := metrics.get("env/cut_off", 0)) > 0.5 and not self.said_cut_off:
            self.said_cut_off = True
            notice(
                f"{share:.0%} of a step's answers were cut off before they ended. If they should "
                "be that long, raise --max_new_tokens."
            )
        if not scores or None in scores:
            self.steps.clear()
            return metrics
        if group_size:
            groups = [scores[i : i + group_size] for i in range(0, len(scores), group_size)]
        else:  # a lone rollout can differ only from the last step's
            groups = [scores if len(scores) > 1 else scores + self.previous]
        self.steps.append(groups)
        self.previous = scores
        for count, share in STALLS.items():
            recent = [group for step in list(self.steps)[-count:] for group in step]
            if len(self.steps) >= count and len(ties(recent)) >= share * len(recent):
                self.say_no_signal(count, recent, group_size)
        if group_size:
            metrics["env/tied_groups"] = len(ties(groups)) / len(groups)
        return metrics

    def say_no_signal(self, steps: int, groups: list[list[Any]], group_size: int | None) -> None:
        if self.said:
            return
        self.said = True
        what = "groups, all the answers to a prompt" if group_size else "steps, all the rollouts"
        notice(
            f"little or no signal for {steps} steps: in {len(ties(groups))} of {len(groups)} "
            f"{what} got the same reward, so none is better than another. Read rollouts.jsonl."
        )


def ties(groups: list[list[Any]]) -> list[Any]:
    """The score of each group in which all are the same."""
    return [group[0] for group in groups if len(set(group)) == 1]
