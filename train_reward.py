"""A reward model from preferences (Ouyang et al. 2022, arXiv 2203.02155), for PPO to train on.

    r = a linear head on the last token's hidden state      w is the chosen answer, l the rejected
    loss = mean over pairs of −log σ(r_w − r_l − margin) + center·(r_w + r_l)²

Pairs that have an answer in common form one example, in which each answer is scored once. Spread
over an epoch, they would train on that answer many times, and overfit (the paper's section 3.5).

An encoder, such as BERT, uses its own classification head. The result opens as an
AutoModelForSequenceClassification.

    python train_reward.py              # the demo
    torchrun --nproc_per_node 2 train_reward.py --model_name_or_path MODEL --train_file PAIRS.jsonl
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils import clip_grad_norm_
from torch.optim.lr_scheduler import LambdaLR

from rlhf.batch import Batch
from rlhf.data import load_data, resolve
from rlhf.ddp import Metrics, micro_batches, prepare_for_ddp, world_size
from rlhf.flags import TrainingFlags, flag
from rlhf.losses import Stats, reward_loss
from rlhf.messages import progress
from rlhf.pretrained import new_reward_model
from rlhf.reward import RewardModel, pair_indices
from rlhf.run import Run, launch
from rlhf.run.optimizer import decay_groups, sharded, warmup_and_decay


@dataclass
class Args(TrainingFlags):
    """reward model"""

    margin: float = flag(0.0, "how much higher the chosen answer should score")
    center: float = flag(0.0, "weight of the term that keeps scores near zero", at_least=0)
    reward_input: str | None = flag(
        None,
        "input format. Default: as the model was trained; else chat, or for strings pair or text",
        choices=["pair", "text", "completion", "chat"],
    )
    reward_column: str = flag("reward", "column of ratings, if rows are single answers, not pairs")

    lr_scheduler_type: str = "linear"
    has_grad_scaler = True


def loss_of(model: Any, batch: Batch, n_pairs: int, args: Args) -> tuple[Tensor, Stats]:
    """A micro-batch's part of the loss. `n_pairs` counts the whole step."""
    scores = model(batch).view(-1)  # [answers]
    r_w, r_l = scores[pair_indices(batch.examples)].unbind(1)  # [pairs] each
    return reward_loss(r_w, r_l, n_pairs, margin=args.margin, center=args.center)


def main(args: Args) -> Path:
    args = resolve(args)  # a frozen copy, with every default filled in
    data = load_data(args, "reward_pairs")
    data.group_pairs()
    run = Run(args, data, show=("loss", "accuracy"))
    rm = new_reward_model(args, data.tokenizer, data.reward_input)

    model: Any = DDP(rm, **prepare_for_ddp(rm)) if world_size() > 1 else rm
    groups, betas = decay_groups(rm, args.weight_decay), (args.adam_beta1, args.adam_beta2)
    optimizer = torch.optim.AdamW(groups, args.learning_rate, betas, fused=True)
    if args.shard_optimizer:
        optimizer = sharded(optimizer)
    schedule = LambdaLR(optimizer, warmup_and_decay(args, run.total_steps))
    scaler = torch.amp.GradScaler(rm.device.type, enabled=rm.dtype == torch.float16)
    run.keep(reward_model=rm, optimizer=optimizer, schedule=schedule, scaler=scaler)

    if run.eval_due():
        evaluate(args, run, rm)
    for step in run.steps():
        examples = data.examples(step)
        n_pairs = sum(len(example.comparisons) for example in examples)
        n_tokens = sum(len(s.ids) for example in examples for s in example.sequences)
        metrics = Metrics()
        batches = micro_batches(rm, examples, args.micro_batch_tokens)
        for batch in batches:
            model.require_backward_grad_sync = batch is batches[-1]
            loss, stats = loss_of(model, batch, n_pairs, args)
            scaler.scale(loss * world_size()).backward()
            metrics.add(stats)
        totals = metrics.total() | {"tokens": n_tokens}

        scaler.unscale_(optimizer)
        grad_norm = clip_grad_norm_(rm.parameters(), args.max_grad_norm or math.inf).item()
        if math.isfinite(grad_norm):
            optimizer.step()
        else:
            run.count_skipped(totals["loss"], grad_norm)
        scaler.update()
        optimizer.zero_grad(set_to_none=world_size() == 1)
        totals |= {"grad_norm": grad_norm, "lr": optimizer.param_groups[0]["lr"]}
        schedule.step()

        run.log(totals)
        if run.eval_due():
            evaluate(args, run, rm)
        if run.checkpoint_due():
            run.save_checkpoint()
    return run.save_model()


@torch.no_grad()
def evaluate(args: Args, run: Run, rm: RewardModel) -> None:
    metrics, baseline = Metrics(), {}
    if examples := run.data.held_out():
        lengths = torch.tensor([len(s.ids) for example in examples for s in example.sequences])
        n_w, n_l = lengths[pair_indices(examples)].unbind(1)
        # The accuracy of "the longer answer wins". A weak reward model learns little else.
        baseline["length_accuracy"] = ((n_w > n_l) + 0.5 * (n_w == n_l)).mean().item()
        for batch in progress(micro_batches(rm, examples, args.micro_batch_tokens)):
            metrics.add(loss_of(rm, batch, len(n_w), args)[1])
    run.log_eval(metrics.total() | baseline)


if __name__ == "__main__":
    launch(main, Args, demo="reward")
