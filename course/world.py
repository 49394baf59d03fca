"""A world so small that every answer can be listed: film reviews of up to three tokens.

Nothing here uses rlhf/. The scripts read the data and the reward as `course/world.py:NAME`.
"""

import itertools
import math
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor

TOKENS = ["<end>", "Verdict:", "not", "very", "good", "bad"]
END, START = 0, 1
PROMPT = "Verdict: "
MAX_TOKENS = 3

# What each review is truly worth, and how many of the data's 20 rows hold it. "very" mostly leads
# to the worst review, yet it is the only way to the best.
REWARDS = {"very good": 2, "good": 1, "not bad": 0.5, "not good": -0.5, "bad": -1, "very bad": -2}
COUNTS = {"very good": 2, "good": 5, "not bad": 2, "not good": 3, "bad": 4, "very bad": 4}
NONSENSE = -2  # the reward of every other answer
COMPARISONS = 12  # of each two reviews, in the preference data

Answer = tuple[int, ...]
Row = dict[str, Any]


def stop_at_end(tokens: Answer) -> Answer:
    return tokens[: tokens.index(END) + 1] if END in tokens else tokens


def text_of(answer: Answer) -> str:
    return " ".join(TOKENS[token] for token in answer if token != END)


ANSWERS = sorted(set(map(stop_at_end, itertools.product(range(len(TOKENS)), repeat=MAX_TOKENS))))
TEXTS = [text_of(answer) for answer in ANSWERS]
REVIEWS = [TEXTS.index(text) for text in REWARDS]  # their places among the 156 answers
TRUE_REWARD = torch.tensor([REWARDS.get(text, NONSENSE) for text in TEXTS])
DATA = torch.tensor([COUNTS.get(text, 0) for text in TEXTS]) / sum(COUNTS.values())


def reward(prompts: list[str], completions: list[str]) -> list[float]:
    return [REWARDS.get(text.strip(), NONSENSE) for text in completions]


def naive_reward(prompts: list[str], completions: list[str]) -> list[float]:
    """A first try at sentiment, which a policy can cheat."""
    return [text.count("good") - text.count("bad") for text in completions]


def prompts() -> list[Row]:
    return [{"prompt": PROMPT}] * 128


def reviews() -> list[Row]:
    return [
        {"prompt": PROMPT, "completion": text, "reward": REWARDS[text]}
        for text, count in COUNTS.items()
        for _ in range(count)
    ]


def pairs() -> list[Row]:
    """One review beats another as often as Bradley-Terry says, to the nearest whole number."""
    return [
        {"prompt": PROMPT, "chosen": a, "rejected": b}
        for a, b in itertools.permutations(REWARDS, 2)
        for _ in range(round(COMPARISONS / (1 + math.exp(REWARDS[b] - REWARDS[a]))))
    ]


def log_probs(model: Any, temperature: float = 1.0) -> Tensor:
    """[156]: each answer's log-prob, which is the sum of its tokens'."""
    ids = torch.tensor([[START, *a] + [END] * (MAX_TOKENS - len(a)) for a in ANSWERS])
    in_answer = torch.tensor([[t < len(a) for t in range(MAX_TOKENS)] for a in ANSWERS])
    inputs, row = ids[:, :-1].unique(dim=0, return_inverse=True)  # many answers begin alike
    logits = model(input_ids=inputs).logits[row] / temperature
    per_token = logits.log_softmax(-1).gather(-1, ids[:, 1:, None]).squeeze(-1)
    return (per_token * in_answer).sum(-1)


@torch.no_grad()
def policy(folder: Path, temperature: float = 1.0) -> Tensor:
    """[156]: the probability that a saved model gives to each answer."""
    return log_probs(hf.AutoModelForCausalLM.from_pretrained(folder), temperature).exp()


def summarise(probs: Tensor) -> Tensor:
    """[156] → [7]: the six reviews, and all the nonsense together."""
    return torch.cat([probs[REVIEWS], 1 - probs[REVIEWS].sum(0, keepdim=True)])


def save_models(folder: Path, seed: int) -> None:
    """Make a one-layer Llama twice: `random`, and `reference`, which stands for the result of SFT.

    The reference writes as the data does nine times in ten, and otherwise any answer at all.
    """
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(TOKENS)}, TOKENS[END]))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token=TOKENS[END])
    config = hf.LlamaConfig(
        vocab_size=len(TOKENS),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=4,
        max_position_embeddings=16,
        initializer_range=0.2,  # large, so that it tells "not bad" from "very bad" from the start
        bos_token_id=None,
        eos_token_id=END,
    )
    torch.manual_seed(seed)
    model = hf.LlamaForCausalLM(config)

    def save(name: str) -> None:
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)

    save("random")
    target = 0.9 * DATA + 0.1 / len(ANSWERS)
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(80):
        optimizer.zero_grad()
        (-target @ log_probs(model)).backward()
        optimizer.step()
    save("reference")
