"""A reward function that checks GSM8K-style answers, whose last line is `#### NUMBER`.

python train_ppo.py --model_name_or_path MODEL --train_file GSM8K.jsonl --template_name model \\
    --reward_fn examples/gsm8k_reward.py:correct
"""

import re

NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?")


def final_number(text: str) -> float | None:
    """The first number after ####, or failing that the last one in the text."""
    before, marker, after = text.partition("####")
    found = NUMBER.findall(after)[:1] if marker else NUMBER.findall(before)[-1:]
    return float(found[0].replace(",", "")) if found else None


def correct(
    prompts: list[str], completions: list[str], answer: list[str], **_: list
) -> list[float]:
    """1 for the right number, else 0. `answer` is the column of that name."""
    pairs = zip(map(final_number, completions), map(final_number, map(str, answer)), strict=True)
    return [float(got is not None and got == want) for got, want in pairs]
