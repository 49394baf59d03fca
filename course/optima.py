"""Each algorithm's exact answer in the world, and how far a saved model is from it.

Nothing here uses rlhf/: models are read with plain transformers, and heads from their weights.
"""

import functools
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers as hf
from safetensors.torch import load_file
from torch import Tensor

from course import world
from course.world import ANSWERS, REVIEWS, TEXTS, TRUE_REWARD, Answer

Values = dict[Answer, float]  # by the tokens so far; for Q, the last of them is the action


def total_variation(p: Tensor, q: Tensor) -> float:
    """The share of the probability that is in the wrong place, from 0 to 1."""
    return (p - q).abs().sum().item() / 2


def best_policy(reference: Tensor, kappa: float, reward: Tensor = TRUE_REWARD) -> Tensor:
    """[156]: π_ref·exp(r/κ), normalised. No policy has a higher reward − κ·KL(π ‖ π_ref)."""
    return (reference.log() + reward / kappa).softmax(0)


@functools.cache
def orpo_minimum(beta: float) -> Tensor:
    """[7]: ORPO's loss reads only the reviews' probabilities, so minimise it over those."""
    order = list(world.REWARDS)
    chosen = torch.tensor([order.index(pair["chosen"]) for pair in world.pairs()])
    rejected = torch.tensor([order.index(pair["rejected"]) for pair in world.pairs()])
    lengths = torch.tensor([len(ANSWERS[i]) for i in REVIEWS])
    logits = torch.zeros(len(REVIEWS) + 1, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([logits], max_iter=500, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        logp = logits.log_softmax(0)[:-1]  # the last is the nonsense
        log_odds = (logp / lengths).exp().logit()
        nll = -logp[chosen].sum() / lengths[chosen].sum()
        total = nll - beta * F.logsigmoid(log_odds[chosen] - log_odds[rejected]).mean()
        [logits.grad] = torch.autograd.grad(total, logits)
        return total.detach()

    optimizer.step(loss)
    return logits.detach().softmax(0).float()


def expectile(values: list[float], tau: float) -> float:
    """The point at which τ × the excess above it equals (1 − τ) × the shortfall, by bisection."""
    low, high = min(values), max(values)
    for _ in range(50):
        middle = (low + high) / 2
        pull = sum((tau if x > middle else 1 - tau) * (x - middle) for x in values)
        low, high = (middle, high) if pull > 0 else (low, middle)
    return low


def ilql_values(tau: float, gamma: float, lam: float = 0) -> tuple[Values, Values]:
    """Q and V wherever the data goes, by dynamic programming from the last token to the first."""
    rows = world.reviews()
    episodes = [ANSWERS[TEXTS.index(row["completion"])] for row in rows]
    rewards = torch.tensor([row["reward"] for row in rows])
    standardised = (rewards - rewards.mean()) / rewards.std()
    q: Values = dict(zip(episodes, standardised.tolist(), strict=True))
    v: Values = {}
    for t in reversed(range(world.MAX_TOKENS)):
        for state in {episode[:t] for episode in episodes if len(episode) > t}:
            taken = [q[e[: t + 1]] for e in episodes if e[:t] == state]
            v[state] = expectile(taken, tau)
            if state:  # the token that led here earned nothing itself
                q[state] = gamma * ((1 - lam) * v[state] + lam * sum(taken) / len(taken))
    return q, v


@torch.no_grad()
def read_heads(folder: Path, states: list[Answer]) -> dict[str, Tensor]:
    """ILQL's saved heads at these states: "v" is [states, 1], and "q.0" and so on [states, 6]."""
    model = hf.AutoModelForCausalLM.from_pretrained(folder)
    weights = load_file(folder / "heads.safetensors")
    inputs = [torch.tensor([[world.START, *state]]) for state in states]
    hidden = torch.stack([model.base_model(ids).last_hidden_state[0, -1] for ids in inputs])

    def layer(name: str, x: Tensor) -> Tensor:
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def values(head: str) -> Tensor:
        out = layer(f"{head}.out", layer(f"{head}.inner", hidden).relu())
        if f"{head}.scale" not in weights:
            return out
        rows, g = model.lm_head.weight, out[:, :-1] * weights[f"{head}.scale"]
        expected = model.lm_head(hidden).softmax(1) @ rows  # a dueling head stores no mean
        center = weights.get(f"{head}.mean", expected)
        return out[:, -1:] + g @ rows.T - (g * center).sum(1, keepdim=True)  # b + g·E

    heads = [name.removesuffix(".out.bias") for name in weights if name.endswith(".out.bias")]
    return {head: values(head) for head in heads}


def ilql_error(folder: Path, tau: float, gamma: float, lam: float = 0) -> float:
    """The largest error of any head, targets included, at any state and action of the data."""
    q, v = ilql_values(tau, gamma, lam)
    states = list(v)
    heads = read_heads(folder, states)
    errors = (heads.pop("v")[:, 0] - torch.tensor(list(v.values()))).tolist()
    for (*state, action), exact in q.items():
        errors += [head[states.index(tuple(state)), action] - exact for head in heads.values()]
    return float(max(map(abs, errors)))


@torch.no_grad()
def learnt_rewards(folder: Path, texts: list[str]) -> Tensor:
    """A saved reward model's score for each of these answers."""
    model = hf.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    inputs = [tokenizer.encode(world.PROMPT + text, return_tensors="pt") for text in texts]
    return torch.cat([model(ids).logits[0] for ids in inputs])


def reward_error(folder: Path) -> float:
    """The largest error on a review, less the shift that preferences cannot reveal."""
    errors = learnt_rewards(folder, list(world.REWARDS)) - TRUE_REWARD[REVIEWS]
    return (errors - errors.mean()).abs().max().item()
