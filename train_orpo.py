"""ORPO (Hong, Lee and Thorne 2024, arXiv 2403.07691): preferences with no reference model.

    a = an answer's mean log-prob per token           w is the chosen answer, l the rejected
    d = log odds(a_w) − log odds(a_l)                 odds(a) = eᵃ / (1 − eᵃ)
    loss = NLL(chosen sequence) − β·mean over pairs of log σ(d)

As in the authors' code, the NLL covers the prompt too. Unlike there, only a conversation's last
turn is compared, and no extra BOS is added. recipes/orpo_ultrafeedback.toml has their settings.

    python train_orpo.py                # the demo
    torchrun --nproc_per_node 2 train_orpo.py --model_name_or_path MODEL --train_file PAIRS.jsonl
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

from rlhf.batch import Batch, Example
from rlhf.data import load_data, resolve
from rlhf.ddp import Metrics, micro_batches, prepare_for_ddp, world_size
from rlhf.flags import GenerativeFlags, flag
from rlhf.losses import Stats, orpo_loss
from rlhf.messages import progress
from rlhf.model import Policy
from rlhf.pretrained import load_policy
from rlhf.run import PolicySampler, Reward, Run, launch
from rlhf.run.optimizer import decay_groups, sharded, warmup_and_decay


@dataclass
class Args(GenerativeFlags):
    """ORPO"""

    beta: float = flag(1.0, "weight of the odds-ratio term (the paper's λ)", at_least=0)
    nll_on_prompt: bool = flag(True, "false: the NLL covers only the chosen answer")
    reward_column: str = flag("reward", "column of ratings, if rows are single answers, not pairs")

    num_train_epochs: float = 2.0
    lr_scheduler_type: str = "linear"
    has_grad_scaler = True


def count_nll_tokens(pairs: list[Example], args: Args) -> int:
    chosen = [pair.sequences[0] for pair in pairs]
    return sum(len(s.ids) - 1 if args.nll_on_prompt else sum(s.is_answer) for s in chosen)


def loss_of(
    model: Any, batch: Batch, n_tokens: int, n_pairs: int, args: Args
) -> tuple[Tensor, Stats]:
    """A micro-batch's part of the loss. `n_tokens` and `n_pairs` count the whole step."""
    # For each pair in turn: the prompt if included, the chosen answer, and the rejected answer.
    logp = model(batch).logp  # [N]
    a_w, a_l = batch.answer_mean(logp).view(-1, 2).unbind(1)  # [pairs] each
    chosen_logp = logp.where(batch.seq % 2 == 0, 0)  # indexing would need a GPU sync
    return orpo_loss(chosen_logp, a_w, a_l, n_tokens, n_pairs, beta=args.beta)


def main(args: Args) -> Path:
    args = resolve(args)  # a frozen copy, with every default filled in
    data = load_data(args, "pairs")
    run = Run(args, data, show=("loss", "rewards/margins", "rewards/accuracies"))
    policy = load_policy(args, data.tokenizer)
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
        evaluate(args, run, policy, sampler, reward)
    for step in run.steps():
        pairs = data.examples(step)
        n_tokens = count_nll_tokens(pairs, args)
        metrics = Metrics()
        batches = micro_batches(policy, pairs, args.micro_batch_tokens, args.nll_on_prompt)
        for batch in batches:
            model.require_backward_grad_sync = batch is batches[-1]
            loss, stats = loss_of(model, batch, n_tokens, len(pairs), args)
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
            evaluate(args, run, policy, sampler, reward)
        if run.checkpoint_due():
            run.save_checkpoint()
    return run.save_model()


@torch.no_grad()
def evaluate(args: Args, run: Run, policy: Policy, sampler: PolicySampler, reward: Reward) -> None:
    metrics = Metrics()
    if pairs := run.data.held_out():
        n_tokens = count_nll_tokens(pairs, args)
        for batch in progress(
            micro_batches(policy, pairs, args.micro_batch_tokens, args.nll_on_prompt)
        ):
            metrics.add(loss_of(policy, batch, n_tokens, len(pairs), args)[1])
    samples = sampler(run.data.eval_prompts)
    run.log_eval(metrics.total(), samples, reward(samples))


if __name__ == "__main__":
    launch(main, Args, demo="orpo")
