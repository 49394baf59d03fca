"""Supervised fine-tuning: maximise the likelihood of the answers. Read this script first.

    loss = −mean over the step's answer tokens of log π(token | everything before it)

The defaults are those of trlx's Alpaca example. Unlike it, we shuffle the data and keep the
trained weights in fp32.

    python train_sft.py                 # the demo
    torchrun --nproc_per_node 2 train_sft.py --model_name_or_path MODEL --train_file DATA.jsonl
"""

import math
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils import clip_grad_norm_
from torch.optim.lr_scheduler import LambdaLR

from rlhf.batch import Example, count_answer_tokens
from rlhf.data import load_data
from rlhf.flags import GenerativeFlags
from rlhf.losses import sft_loss
from rlhf.pretrained import load_policy
from rlhf.run import Metrics, PolicySampler, Reward, Run, launch, world_size
from rlhf.run.distributed import micro_batches, prepare_for_ddp
from rlhf.run.optimizer import decay_groups, sharded, warmup_and_decay


@dataclass
class Args(GenerativeFlags):
    """SFT"""

    max_steps: int | None = 2400
    learning_rate: float = 2e-5
    adam_beta2: float = 0.95
    weight_decay: float = 1e-6
    eval_steps: int = 100
    has_grad_scaler = True  # not a flag: the GradScaler below allows float16


def main(args: Args) -> None:
    data = load_data(args, "answers")
    run = Run(args, data)
    policy = load_policy(args, data.tokenizer)
    sampler, reward = PolicySampler(args, data, policy), Reward(args, data)  # for evaluations

    # DDP averages gradients over the ranks in each backward pass that is outside `no_sync`.
    model = DDP(policy, **prepare_for_ddp(policy)) if world_size() > 1 else policy
    no_sync = getattr(model, "no_sync", nullcontext)
    groups, betas = decay_groups(policy, args.weight_decay), (args.adam_beta1, args.adam_beta2)
    optimizer = torch.optim.AdamW(groups, args.learning_rate, betas, fused=True)
    if args.shard_optimizer:
        optimizer = sharded(optimizer)
    schedule = LambdaLR(optimizer, warmup_and_decay(args, run.total_steps))
    # Loss scaling keeps float16 gradients from underflowing. In other types it does nothing.
    scaler = torch.amp.GradScaler(policy.device.type, enabled=policy.dtype == torch.float16)
    # Checkpoints save these, and --resume restores them here.
    run.keep(policy=policy, optimizer=optimizer, schedule=schedule, scaler=scaler)

    def run_loss(examples: list[Example], *, backward: bool) -> dict[str, float]:
        """The loss of these examples, of which each rank runs its share in micro-batches."""
        n_tokens = count_answer_tokens(examples)  # of all ranks, so the split changes nothing
        metrics = Metrics()
        batches = micro_batches(policy, examples, args.micro_batch_tokens)
        for batch in batches:
            with nullcontext() if batch is batches[-1] else no_sync():  # sync once, at the end
                loss = sft_loss(model(batch).logp, n_tokens)
                if backward:  # DDP averages over the ranks, and we want their sum
                    scaler.scale(loss * world_size()).backward()
            metrics.add({"loss": loss})
        return metrics.total() | {"tokens": n_tokens}

    @torch.no_grad()
    def evaluate() -> None:
        held_out = data.held_out()
        metrics = run_loss(held_out, backward=False) if held_out else {}
        samples = sampler(data.eval_prompts)
        run.log_eval(metrics, samples, reward(samples))

    if run.eval_due():
        evaluate()
    for step in run.steps():  # from 1, or from where a resumed run stopped
        metrics = run_loss(data.examples(step), backward=True)  # the same examples on every rank
        scaler.unscale_(optimizer)
        grad_norm = clip_grad_norm_(policy.parameters(), args.max_grad_norm or math.inf).item()
        if math.isfinite(grad_norm):
            optimizer.step()
        else:
            run.count_skipped(metrics["loss"], grad_norm)
        scaler.update()
        # Under DDP, zero the gradients in place: new ones would be a second copy of its buffers.
        optimizer.zero_grad(set_to_none=world_size() == 1)
        metrics |= {"grad_norm": grad_norm, "lr": optimizer.param_groups[0]["lr"]}
        schedule.step()

        run.log(metrics)
        if run.eval_due():
            evaluate()
        if run.checkpoint_due():
            run.save_checkpoint()
    run.save_model()


if __name__ == "__main__":
    launch(main, Args, demo="sft")
