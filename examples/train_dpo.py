"""DPO (Rafailov et al. 2023, arXiv 2305.18290): `train_orpo.py`, copied and changed.

    r = β·Σ over an answer of (log π − log π_ref)     w is the chosen answer, l the rejected
    loss = mean over pairs of −log σ(r_w − r_l)

That is a reward model's loss, on the reward that the policy implies. π_ref is the policy as it
began, so the loss starts at ln 2.

    python -m examples.train_dpo --model_name_or_path MODEL --train_file PAIRS.jsonl
"""

from dataclasses import dataclass

import torch

from rlhf.batch import Example, count_answer_tokens
from rlhf.data import load_data
from rlhf.flags import GenerativeFlags, flag
from rlhf.losses import reward_loss
from rlhf.model import Reference
from rlhf.pretrained import load_policy
from rlhf.run import Metrics, Run, Sampler, launch


@dataclass
class Args(GenerativeFlags):
    """DPO"""

    beta: float = flag(0.1, "how closely the policy is held to the reference", above=0)

    max_length: int | None = 2048
    num_train_epochs: float = 1.0
    learning_rate: float = 1e-6
    lr_scheduler_type: str = "cosine"
    gradient_checkpointing: bool = True


def main(args: Args) -> None:
    data = load_data(args, "pairs")
    run = Run(args, data, show=("loss", "margin", "accuracy"))
    policy = load_policy(args, data.tokenizer)
    reference = Reference(policy)
    sampler = Sampler(args, data, policy)
    model, optimizer = run.start(policy)  # `policy` inside DDP, and AdamW

    def run_loss(pairs: list[Example], *, backward: bool) -> dict[str, float]:
        """The loss of these pairs, of which each rank runs its share in micro-batches."""
        n_tokens = count_answer_tokens(pairs)
        metrics = Metrics()
        for batch in run.micro_batches(pairs):
            log_ratio = model(batch).logp - reference(batch).logp  # [N]
            r_w, r_l = (args.beta * batch.answer_sum(log_ratio)).view(-1, 2).unbind(1)
            loss, stats = reward_loss(r_w, r_l, len(pairs), margin=0.0, center=0.0)
            if backward:
                loss.backward()
            metrics.add(stats)
        return metrics.total() | {"tokens": n_tokens}

    @torch.no_grad()
    def evaluate() -> None:
        held_out = data.held_out()
        metrics = run_loss(held_out, backward=False) if held_out else {}
        run.log_eval(metrics, sampler(data.eval_prompts))

    if run.step == 0:  # not when resuming
        evaluate()
    for step in run.steps():
        metrics = run_loss(data.examples(step), backward=True)
        metrics["grad_norm"] = optimizer.clip_grad_norm()
        optimizer.step_if_finite(metrics["loss"])

        run.log(metrics)
        if run.eval_due():
            evaluate()
        if run.checkpoint_due():
            run.save_checkpoint()
    run.save_model()


if __name__ == "__main__":
    launch(main, Args)
