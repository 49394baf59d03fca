"""Run your new algorithm in the tiny world, and compare it with the known answer.

python -m course.judge rloo my_rloo.py
python -m course.judge ipo my_ipo.py

Many wrong losses end near the right place, so the size of the gradient is checked too, against the
exercise's equation as it is written out here.
"""

import argparse
import json
import sys
from collections import Counter
from pathlib import Path

import torch
import transformers as hf
from torch import Tensor

from course import optima, world
from course.lab import KAPPA, Flags, Lab, logged

DISTANCE_LIMIT, GRADIENT_LIMIT = 0.06, 0.002
OTHER_KAPPA = 0.3  # at 0.5, a mistaken 2κ would equal 1 / (2κ)
STEP = 4  # whose gradient is checked; at the first, the KL is still 0
GROUP = 4


def rloo_ends(lab: Lab, script: Path) -> tuple[Tensor, Tensor]:
    """The script's policy and the known one, over all the answers."""
    learnt = world.policy(lab.train("grpo", "my-rloo", script))
    return learnt, optima.best_policy(world.policy(lab.reference), KAPPA)


def ipo_ends(lab: Lab, script: Path) -> tuple[Tensor, Tensor]:
    """The same among the six reviews, since the pairs say nothing about any other answer."""
    learnt = world.policy(lab.train("dpo", "my-ipo", script))[world.REVIEWS]
    wins = Counter(pair["chosen"] for pair in world.pairs())
    # Against a review drawn from all six. Meeting itself adds the same to each, and so cancels.
    win_rates = torch.tensor([wins[text] for text in world.REWARDS])
    win_rates = win_rates / (world.COMPARISONS * len(world.REWARDS))
    known = world.policy(lab.reference)[world.REVIEWS] * torch.exp(win_rates / KAPPA)
    return learnt / learnt.sum(), known / known.sum()


def rloo_loss(log_ratio: Tensor, run: Path) -> Tensor:
    """On the answers that the script sampled. `log_ratio` [156] is log π − log π_ref."""
    lines = (run / "rollouts.jsonl").read_text(encoding="utf-8").splitlines()
    texts = [row["completion"] for row in map(json.loads, lines) if row["step"] == STEP]
    sampled = [world.TEXTS.index(text.strip()) for text in texts]
    rewards = (world.TRUE_REWARD - OTHER_KAPPA * log_ratio.detach())[sampled].view(-1, GROUP)
    others = rewards @ (1 - torch.eye(GROUP)) / (GROUP - 1)
    n_tokens = sum(len(world.ANSWERS[i]) for i in sampled)
    return -(rewards - others).flatten() @ log_ratio[sampled] / n_tokens


def ipo_loss(log_ratio: Tensor, run: Path) -> Tensor:
    h_w, h_l = (
        log_ratio[[world.TEXTS.index(pair[side]) for pair in world.pairs()]]
        for side in ("chosen", "rejected")
    )
    return (h_w - h_l - 1 / (2 * OTHER_KAPPA)).square().mean()


ALGORITHMS = {"rloo": ("grpo", rloo_ends, rloo_loss), "ipo": ("dpo", ipo_ends, ipo_loss)}


def gradient_ratio(lab: Lab, name: str, script: Path) -> float:
    """The norm of the script's gradient at one step, over that of the equation's."""
    original, _, loss = ALGORITHMS[name]
    flags: Flags = {"beta": OTHER_KAPPA, "max_steps": STEP, "save_steps": STEP - 1}
    flags |= {"group_size": GROUP, "num_logged_rollouts": 10**6} if name == "rloo" else {}
    run = lab.train(original, f"my-{name}-gradient", script, **flags)
    model = hf.AutoModelForCausalLM.from_pretrained(run / f"checkpoint-{STEP - 1}")
    log_ratio = world.log_probs(model) - world.policy(lab.reference).log()
    grads = torch.autograd.grad(loss(log_ratio, run), list(model.parameters()))
    return logged(run, "grad_norm")[STEP] / torch.nn.utils.get_total_norm(grads).item()


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m course.judge", description=__doc__.splitlines()[0])
    parser.add_argument("algorithm", choices=ALGORITHMS)
    parser.add_argument("script", type=Path)
    args = parser.parse_args(argv)
    if not args.script.is_file():
        parser.error(f"there is no script {args.script}. course/exercises.md says which to copy.")
    lab, (_, ends, _) = Lab(), ALGORITHMS[args.algorithm]
    distance = optima.total_variation(*ends(lab, args.script))
    ratio = gradient_ratio(lab, args.algorithm, args.script)
    right = distance < DISTANCE_LIMIT and abs(ratio - 1) < GRADIENT_LIMIT
    print(
        f"{'Right' if right else 'Not yet'}: {args.script} ends {distance:.3f} from the known "
        f"answer, and the limit is {DISTANCE_LIMIT}.\n"
        f"Its gradient is {ratio:.3f} times as large as the equation's, and should be equal."
    )
    sys.exit(0 if right else 1)


if __name__ == "__main__":
    main(sys.argv[1:])
