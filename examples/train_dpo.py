"""DPO (Rafailov et al. 2023, arXiv 2305.18290): `train_orpo.py`, copied and changed.

    r = β·Σ over an answer of (log π − log π_ref)     w is the chosen answer, l the rejected
    loss = mean over pairs of −log σ(r_w − r_l) + nll_weight·NLL(w)

The first term is a reward model's loss on the policy's implicit reward r. π_ref is the policy
before training, so it starts at ln 2. It can fall while both answers become less likely. The second
term, the chosen answer's mean NLL per token, prevents that (Pang et al. 2024, arXiv 2404.19733).

    python -m examples.train_dpo --model_name_or_path MODEL --train_file PAIRS.jsonl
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

from rlhf.batch import Batch, count_answer_tokens
from rlhf.data import load_data, resolve
from rlhf.ddp import Metrics, micro_batches, prepare_for_ddp, world_size
from rlhf.flags import GenerativeFlags, flag
from rlhf.losses import Stats, reward_loss
from rlhf.messages import progress
from rlhf.model import Policy, Reference
from rlhf.pretrained import load_policy
from rlhf.run import PolicySampler, Reward, Run, launch
from rlhf.run.optimizer import decay_groups, sharded, warmup_and_decay


@dataclass
class Args(GenerativeFlags):
    """DPO"""

    beta: float = flag(0.1, "β: higher keeps the policy closer to the reference", above=0)
    nll_weight: float = flag(1.0, "weight of the NLL. 0: as in the paper", at_least=0)
    reward_column: str = flag("reward", "column of ratings, if rows are single answers, not pairs")

    lr_scheduler_type: str = "linear"
    learning_rate_at_7b = 1e-6
    has_grad_scaler = True


def loss_of(
    model: Any, reference: Reference, batch: Batch, n_pairs: int, args: Args
) -> tuple[Tensor, Stats]:
    """A micro-batch's part of the loss. `n_pairs` counts the whole step."""
    logp = model(batch).logp  # [N]
    log_ratio = logp - reference(batch).logp
    r_w, r_l = (args.beta * batch.answer_sum(log_ratio)).view(-1, 2).unbind(1)
    loss, stats = reward_loss(r_w, r_l, n_pairs, margin=0.0, center=0.0)
    nll = -batch.answer_mean(logp)[::2].sum() / n_pairs
    loss = loss + args.nll_weight * nll
    return loss, stats | {"loss": loss, "nll_loss": nll}


def main(args: Args) -> Path:
    args = resolve(args)  # a frozen copy, with every default filled in
    data = load_data(args, "pairs")
    run = Run(args, data, show=("loss", "margin", "accuracy"))
    policy = load_policy(args, data.tokenizer)
    reference = Reference(policy)
    sampler, reward = PolicySampler(args, data, policy), Reward(args, data)

    model: Any = DDP(policy, **prepare_for_ddp(policy)) if world_size() > 1 else policy
    groups, betas = decay_groups(policy, args.weight_decay), (args.adam_beta1, args.adam_beta2)
    optimizer = torch.optim.AdamW(groups, args.learning_rate, betas, fused=True)
    if args.shard_optimizer:
        optimizer = sharded(optimizer)
    schedule = LambdaLR(optimizer, warmup_and_decay(args, run.total_steps))
    scaler = torch.amp.GradScaler(policy.device.type, enabled=policy.dtype == torch.float16)
    run.keep(policy=policy, optimizer=optimizer, schedule=schedule, scaler=scaler)

    if run.eval_due():
        evaluate(args, run, policy, sampler, reward, reference)
    for step in run.steps():
        pairs = data.examples(step)
        n_tokens = count_answer_tokens(pairs)
        metrics = Metrics()
        batches = micro_batches(policy, pairs, args.micro_batch_tokens)
        for batch in batches:
            model.require_backward_grad_sync = batch is batches[-1]
            loss, stats = loss_of(model, reference, batch, len(pairs), args)
            scaler.scale(loss * world_size()).backward()
            metrics.add(stats)
        totals = metrics.total() | {"tokens": n_tokens}

        scaler.unscale_(optimizer)
        grad_norm = clip_grad_norm_(policy.parameters(), args.max_grad_norm or math.inf).item()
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
            evaluate(args, run, policy, sampler, reward, reference)
        if run.checkpoint_due():
            run.save_checkpoint()
    return run.save_model()


@torch.no_grad()
def evaluate(
    args: Args,
    run: Run,
    policy: Policy,
    sampler: PolicySampler,
    reward: Reward,
    reference: Reference,
) -> None:
    metrics = Metrics()
    if pairs := run.data.held_out():
        for batch in progress(micro_batches(policy, pairs, args.micro_batch_tokens)):
            metrics.add(loss_of(policy, reference, batch, len(pairs), args)[1])
    samples = sampler(run.data.eval_prompts)
    run.log_eval(metrics.total(), samples, reward(samples))


if __name__ == "__main__":
    launch(main, Args)
