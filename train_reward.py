"""A reward model from preferences (Ouyang et al. 2022, arXiv 2203.02155), for PPO to train on.

    r = a linear head on the last token's hidden state      w is the chosen answer, l the rejected
    loss = mean over pairs of −log σ(r_w − r_l − margin) + center·(r_w + r_l)²

An encoder, such as BERT, uses its own classification head. The result opens as an
AutoModelForSequenceClassification.

    python train_reward.py              # the demo
    torchrun --nproc_per_node 2 train_reward.py --model_name_or_path MODEL --train_file PAIRS.jsonl
"""

from dataclasses import dataclass

import torch

from rlhf.batch import Example
from rlhf.data import load_data
from rlhf.flags import TrainingFlags, flag
from rlhf.losses import reward_loss
from rlhf.pretrained import new_reward_model
from rlhf.run import Metrics, Run, launch


@dataclass
class Args(TrainingFlags):
    """reward model"""

    margin: float = flag(0.0, "by how much the chosen answer should win")
    center: float = flag(0.0, "the weight of the term that keeps scores near zero", at_least=0)
    reward_input: str | None = flag(
        None,
        "what the model reads; if unset, chat for conversations, else text (an encoder: pair)",
        choices=["pair", "text", "completion", "chat"],
    )

    per_device_train_batch_size: int = 8
    lr_scheduler_type: str = "linear"


def main(args: Args) -> None:
    data = load_data(args, "reward_pairs")
    run = Run(args, data, show=("loss", "accuracy"))
    reward_model = new_reward_model(args, data.tokenizer, data.reward_input)
    model, optimizer = run.start(reward_model)  # `reward_model` inside DDP, and AdamW

    def run_loss(pairs: list[Example], *, backward: bool) -> dict[str, float]:
        """The loss of these pairs, of which each rank runs its share in micro-batches."""
        metrics = Metrics()
        for batch in run.micro_batches(pairs):
            r_w, r_l = model(batch).view(-1, 2).unbind(1)  # [pairs] each
            loss, stats = reward_loss(r_w, r_l, len(pairs), margin=args.margin, center=args.center)
            if backward:
                loss.backward()
            metrics.add(stats)
        return metrics.total() | {"tokens": sum(len(s.ids) for p in pairs for s in p.sequences)}

    @torch.no_grad()
    def evaluate() -> None:
        held_out = data.held_out()
        run.log_eval(run_loss(held_out, backward=False) if held_out else {})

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
    launch(main, Args, demo="reward")
