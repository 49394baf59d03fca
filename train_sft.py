"""Supervised fine-tuning: maximise the likelihood of the answers. Read this script first.

    loss = −mean over the step's answer tokens of log π(token | everything before it)

recipes/sft_alpaca.toml is trlx's Alpaca example. Unlike it, we shuffle the data and keep the
trained weights in fp32.

    python train_sft.py                 # the demo
    torchrun --nproc_per_node 2 train_sft.py --model_name_or_path MODEL --train_file DATA.jsonl
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils import clip_grad_norm_
from torch.optim.lr_scheduler import LambdaLR

from rlhf.batch import count_answer_tokens
from rlhf.data import load_data, resolve
from rlhf.ddp import Metrics, micro_batches, prepare_for_ddp, world_size
from rlhf.flags import GenerativeFlags
from rlhf.losses import sft_loss
from rlhf.messages import progress
from rlhf.model import Policy
from rlhf.pretrained import load_policy
from rlhf.run import PolicySampler, Reward, Run, launch
from rlhf.run.optimizer import decay_groups, sharded, warmup_and_decay


@dataclass
class Args(GenerativeFlags):
    """SFT"""

    num_train_epochs: float = 2.0
    lr_scheduler_type: str = "linear"
    has_grad_scaler = True  # not a flag: the GradScaler below allows float16


def main(args: Args) -> Path:
    args = resolve(args)  # a frozen copy, with every default filled in
    data = load_data(args, "answers")
    run = Run(args, data)
    policy = load_policy(args, data.tokenizer)
    sampler, reward = PolicySampler(args, data, policy), Reward(args, data)  # for evaluations

    # On several ranks, DDP averages their gradients during the backward pass.
    model: Any = DDP(policy, **prepare_for_ddp(policy)) if world_size() > 1 else policy
    groups, betas = decay_groups(policy, args.weight_decay), (args.adam_beta1, args.adam_beta2)
    optimizer = torch.optim.AdamW(groups, args.learning_rate, betas, fused=True)
    if args.shard_optimizer:
        optimizer = sharded(optimizer)
    schedule = LambdaLR(optimizer, warmup_and_decay(args, run.total_steps))
    # Loss scaling keeps float16 gradients from underflowing. In other dtypes it does nothing.
    scaler = torch.amp.GradScaler(policy.device.type, enabled=policy.dtype == torch.float16)
    # Checkpoints save these, and --resume restores them here.
    run.keep(policy=policy, optimizer=optimizer, schedule=schedule, scaler=scaler)

    if run.eval_due():
        evaluate(args, run, policy, sampler, reward)
    for step in run.steps():  # from 1, or from where a resumed run stopped
        examples = data.examples(step)  # the same on every rank
        n_tokens = count_answer_tokens(examples)  # of all ranks, so the split changes nothing
        metrics = Metrics()
        batches = micro_batches(policy, examples, args.micro_batch_tokens)  # only this rank's
        for batch in batches:
            model.require_backward_grad_sync = batch is batches[-1]  # DDP averages once, at the end
            loss = sft_loss(model(batch).logp, n_tokens)
            scaler.scale(loss * world_size()).backward()  # DDP averages, and we want the ranks' sum
            metrics.add({"loss": loss})
        totals = metrics.total() | {"tokens": n_tokens}

        scaler.unscale_(optimizer)
        grad_norm = clip_grad_norm_(policy.parameters(), args.max_grad_norm or math.inf).item()
        if math.isfinite(grad_norm):
            optimizer.step()
        else:
            run.count_skipped(totals["loss"], grad_norm)
        scaler.update()
        # Under DDP, zero the gradients in place: new ones would be a second copy of its buffers.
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
    if examples := run.data.held_out():
        n_tokens = count_answer_tokens(examples)
        for batch in progress(micro_batches(policy, examples, args.micro_batch_tokens)):
            metrics.add({"loss": sft_loss(policy(batch).logp, n_tokens)})
    samples = sampler(run.data.eval_prompts)
    run.log_eval(metrics.total(), samples, reward(samples))


if __name__ == "__main__":
    launch(main, Args, demo="sft")
