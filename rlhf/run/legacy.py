"""The first release's way to train, kept for the scripts that were copied from it.

There `run.start` made DDP and the optimizer, and the sampler also scored. No new code needs this.
"""

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from rlhf.batch import Batch, Example
from rlhf.data import Data, Prompt
from rlhf.flags.groups import GenerativeFlags, world_size
from rlhf.generate import Steer
from rlhf.messages import notice
from rlhf.model import Backbone, Policy
from rlhf.pretrained.save import stop_at
from rlhf.run.distributed import micro_batches, per_token, prepare_for_ddp
from rlhf.run.optimizer import decay_groups, local_part, sharded, warmup_and_decay
from rlhf.run.sampler import PolicySampler, Sample
from rlhf.run.scoring import Reward


class Optimizer:
    """AdamW with its schedule and clipping. Its gradients are sums over the ranks."""

    def __init__(self, run: Any, model: nn.Module) -> None:
        self.run, self.args = run, (args := run.args)
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        groups, betas = decay_groups(model, args.weight_decay), (args.adam_beta1, args.adam_beta2)
        adamw = torch.optim.AdamW(groups, args.learning_rate, betas, weight_decay=0, fused=True)
        self.adamw = sharded(adamw) if args.shard_optimizer else adamw
        self.local = local_part(self.adamw)
        self.lr, self.grad_norm = args.learning_rate, 0.0
        self.summed = False  # whether the gradients already hold every rank's share

    skipped = property(lambda self: self.run.counts.skipped)
    bad_in_a_row = property(lambda self: self.run.counts.bad_in_a_row)

    def sum_bucket(self, _: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        self.summed = True
        work = dist.all_reduce(bucket.buffer(), async_op=True)
        return work.get_future().then(lambda done: done.value()[0])

    def before_forward(self, *_: Any) -> None:
        """With more to add, each rank keeps a share of the sum, so that it is counted once."""
        if self.summed and torch.is_grad_enabled():
            for p in self.parameters.values():
                if p.grad is not None:
                    p.grad /= world_size()
            self.summed = False

    def follow_schedule(self) -> None:
        factor = warmup_and_decay(self.args, self.run.total_steps)(self.run.step - 1)
        self.lr = self.args.learning_rate * factor

    def clip_grad_norm(self) -> float:
        limit = self.args.max_grad_norm or math.inf
        self.grad_norm = nn.utils.clip_grad_norm_(self.parameters.values(), limit).item()
        return self.grad_norm

    def step_if_finite(self, loss: float) -> None:
        if math.isfinite(loss) and math.isfinite(self.grad_norm):
            if len({group["lr"] for group in self.adamw.param_groups}) > 1:
                notice("run.start's optimizer sets one learning rate for all: see train_sft.py")
            for group in self.adamw.param_groups:
                group["lr"] = self.lr
            self.adamw.step()
            self.zero_grad()
        else:
            self.zero_grad()
            self.run.count_skipped(loss, self.grad_norm)

    def skip(self) -> None:
        self.zero_grad()
        self.run.count_skipped(0.0, 0.0)

    def zero_grad(self) -> None:
        self.adamw.zero_grad(set_to_none=world_size() == 1)
        self.summed = False


class FirstRelease:
    """The methods that `Run` had then."""

    optimizer: Any = None

    def start(self: Any, model: Backbone, **keep: Any) -> tuple[nn.Module, Optimizer]:
        self.wrapped, self.optimizer = model, Optimizer(weakref.proxy(self), model)
        if world_size() > 1:
            self.wrapped = DistributedDataParallel(model, **prepare_for_ddp(model))
            self.wrapped.register_comm_hook(None, self.optimizer.sum_bucket)
            self.wrapped.register_forward_pre_hook(self.optimizer.before_forward)
        self.keep(model=model, optimizer=self.optimizer.adamw, **keep)
        return self.wrapped, self.optimizer

    def micro_batches(
        self: Any, examples: list[Example], include_prompt: bool = False
    ) -> Iterator[Any]:
        batches = micro_batches(self.model, examples, self.args.micro_batch_tokens, include_prompt)
        no_sync = getattr(getattr(self, "wrapped", None), "no_sync", nullcontext)
        for batch in batches:
            with nullcontext() if batch is batches[-1] else no_sync():
                yield batch

    def per_token(
        self: Any, examples: list[Example], compute: Callable[[Batch], list[Tensor]]
    ) -> Tensor:
        return per_token(self.model, examples, self.args.micro_batch_tokens, compute)


class Sampler(PolicySampler):
    """A `PolicySampler` and a `Reward` in one, whose calls in a step share their random numbers."""

    def __init__(self, args: GenerativeFlags, data: Data, policy: Policy) -> None:
        stop_at(policy.net, data.end_ids)
        super().__init__(args, data, policy)
        self.reward = Reward(args, data)
        self.last_step, self.warned = 0, False

    scorer = property(
        lambda self: self.reward.scorer, lambda self, new: setattr(self.reward, "scorer", new)
    )

    def __call__(
        self,
        prompts: list[Prompt],
        step: int = 0,
        steer: Steer | None = None,
        tags: dict[str, float] | None = None,
        *,
        draw: int | None = None,
    ) -> list[Sample]:
        if 0 < step == self.last_step and draw is None and not self.warned:
            notice("the sampler's calls in a step share their random numbers: pass draw=1, 2, …")
            self.warned = True
        self.last_step = step
        samples = super().__call__(prompts, step, steer, tags, draw=draw or 0)
        for sample, score in zip(samples, self.reward.over_ranks(self.score, samples), strict=True):
            sample.reward = score
        return samples

    def score(self, prompts: list[Prompt], completions: list[str]) -> list[Any]:
        return self.reward.score(prompts, completions)
