"""On-policy distillation: `train_sft.py`, copied and changed.

The student writes the answers, and at each of their tokens it learns the teacher's whole
distribution. So it is corrected on its own mistakes, which never occur in an offline data set:

    loss = mean over answer tokens of KL(π(· | s) ‖ π_teacher(· | s)), summed over the vocabulary

No gradient flows through the sampling. The teacher must have the student's vocabulary.

    python -m examples.train_distill --model_name_or_path STUDENT \\
        --teacher_name_or_path TEACHER --train_file PROMPTS.jsonl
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
from rlhf.messages import UserError, progress
from rlhf.model import Policy
from rlhf.pretrained import load_frozen, load_policy
from rlhf.run import PolicySampler, Reward, Run, launch
from rlhf.run.optimizer import decay_groups, sharded, warmup_and_decay


@dataclass
class Args(GenerativeFlags):
    """distillation"""

    teacher_name_or_path: str = flag("", "the model to imitate", model=True)

    micro_batch_tokens: int = 1024  # small, as each token holds several vectors of logits
    max_steps: int | None = 200
    lr_scheduler_type: str = "linear"
    learning_rate_at_7b = 3e-6
    has_grad_scaler = True
    trains_on_samples = True

    def check(self) -> None:
        super().check()
        if not self.teacher_name_or_path:
            raise UserError("no teacher. Give --teacher_name_or_path.")


def distill_loss(model: Any, teacher: Policy, batch: Batch, n_tokens: int) -> Tensor:
    logp = model(batch, logits=True).logits.log_softmax(-1)  # [N, V]
    with torch.no_grad():  # a larger teacher may pad its vocabulary further
        wanted = teacher(batch, logits=True).logits[:, : logp.shape[1]]
    return (logp.exp() * (logp - wanted.log_softmax(-1))).sum() / n_tokens


def main(args: Args) -> Path:
    args = resolve(args)  # a frozen copy, with every default filled in
    data = load_data(args, "prompts")
    run = Run(args, data)
    policy = load_policy(args, data.tokenizer)
    teacher = load_frozen(args, args.teacher_name_or_path, like=policy)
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
        evaluate(args, run, policy, sampler, reward, teacher)
    for step in run.steps():
        examples = [sample.as_example() for sample in sampler(data.prompts(step), step)]
        n_tokens = count_answer_tokens(examples)
        metrics = Metrics()
        batches = micro_batches(policy, examples, args.micro_batch_tokens)
        for batch in batches:
            model.require_backward_grad_sync = batch is batches[-1]
            loss = distill_loss(model, teacher, batch, n_tokens)
            scaler.scale(loss * world_size()).backward()
            metrics.add({"loss": loss})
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
            evaluate(args, run, policy, sampler, reward, teacher)
        if run.checkpoint_due():
            run.save_checkpoint()
    return run.save_model()


@torch.no_grad()
def evaluate(
    args: Args, run: Run, policy: Policy, sampler: PolicySampler, reward: Reward, teacher: Policy
) -> None:
    metrics, samples = Metrics(), sampler(run.data.eval_prompts)
    if examples := [sample.as_example() for sample in samples]:
        n_tokens = count_answer_tokens(examples)
        for batch in progress(micro_batches(policy, examples, args.micro_batch_tokens)):
            metrics.add({"loss": distill_loss(policy, teacher, batch, n_tokens)})
    run.log_eval(metrics.total(), samples, reward(samples))


if __name__ == "__main__":
    launch(main, Args)
