"""From an evaluation's samples to its rows in metrics.jsonl and samples.jsonl."""

from typing import Any

from rlhf.run.metrics import conversation_details, degeneration, reward_summary
from rlhf.run.samples import Sample, variants


def evaluation_rows(
    metrics: dict[str, float], samples: list[Sample], rewards: list[Any] | None
) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """The metrics with a summary of the rewards for each set of tags; and a row for each sample."""
    rows = []
    metrics = metrics | conversation_details(samples)
    metrics = {f"eval/{name}": x for name, x in metrics.items() if name != "tokens"}
    by_tags: dict[str, list[tuple[Sample, float]]] = {}
    rewards, prompts = rewards or [s.reward for s in samples], [s.prompt for s in samples]
    keys = variants(prompts, [prompt.text for prompt in prompts])
    for sample, reward, key in zip(samples, rewards, keys, strict=True):
        texts = {"prompt": sample.prompt.text, "completion": sample.text} | key
        parts = {"reward_parts": sample.reward_parts} if sample.reward_parts else {}
        rows.append(texts | {"reward": reward} | parts | sample.tags)
        if reward is not None:
            suffix = "".join(f"@{name}={value:g}" for name, value in sample.tags.items())
            by_tags.setdefault(suffix, []).append((sample, reward))
    for suffix, scored in by_tags.items():
        tagged = [sample for sample, _ in scored]
        summary = reward_summary(tagged, [float(x) for _, x in scored]) | degeneration(tagged)
        metrics |= {f"eval/{name}{suffix}": x for name, x in summary.items()}
    return metrics, rows
