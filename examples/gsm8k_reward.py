"""A reward function for problems whose `answer` is a plain number, or ends in `#### NUMBER`.

python train_ppo.py --model_name_or_path MODEL --train_file GSM8K.jsonl \\
    --reward_fn examples/gsm8k_reward.py:correct
"""

from rlhf.checkers import gold_number, is_right
from rlhf.run import checks_columns


@checks_columns(answer=gold_number)
def correct(
    prompts: list[str], completions: list[str], answer: list[str], **_: list
) -> list[float]:
    """1 for the right number, else 0. `answer` is the column of that name."""
    return [float(is_right(text, gold)) for text, gold in zip(completions, answer, strict=True)]
