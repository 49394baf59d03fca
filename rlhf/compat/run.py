"""Earlier releases' `Run` and `Sampler`, for the scripts that were copied from them.

In the first, `run.start` made DDP and the optimizer, and the sampler also scored.
"""

import math
import operator
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

from rlhf.batch import Batch, Example
from rlhf.data import Data, Prompt
from rlhf.ddp import micro_batches, per_token, prepare_for_ddp, world_size
from rlhf.flags.groups import GenerativeFlags
from rlhf.generate import Steer
from rlhf.messages import UserError, notice
from rlhf.model import Backbone, Policy
from rlhf.pretrained.save import stop_at
from rlhf.run.optimizer import decay_groups, local_part, sharded, warmup_and_decay
from rlhf.run.rewards import Reward
from rlhf.run.rollouts import SignalWatch
from rlhf.run.run import DIVERGED
from rlhf.run.sampler import PolicySampler, Sample

MOVED_FIELDS = {"checkpoint": "saver.resumes_from", "counts": "guard.counts"} | {
    name: f"{part}.{name}"
    for part, names in {
        "saver": "folder first_step saved_step holds_result earlier identity",
        "current": "started seconds scored group_size updates_before",
        "logger": "show bar signal_watch",
    }.items()
    for name in names.split()
}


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


def moved_field(run: Any, name: str) -> Any:
    if name == "optimizer":  # unless `start` has made one
        return None
    if name not in MOVED_FIELDS:
        raise AttributeError(f"'Run' object has no attribute {name!r}")
    if MOVED_FIELDS[name].startswith("logger.") and run.logger is None:  # only rank 0 has one
        return {"show": (), "bar": tqdm(disable=True), "signal_watch": SignalWatch()}[name]
    return operator.attrgetter(MOVED_FIELDS[name])(run)


class OldMethods:
    """Each is called with a `Run` as `self`."""

    def start(self: Any, model: Backbone, **keep: Any) -> tuple[nn.Module, Optimizer]:
        self.wrapped, self.optimizer = model, (optimizer := Optimizer(self, model))
        if world_size() > 1:
            self.wrapped = DistributedDataParallel(model, **prepare_for_ddp(model))
            self.wrapped.register_comm_hook(None, optimizer.sum_bucket)
            self.wrapped.register_forward_pre_hook(optimizer.before_forward)
        self.keep(model=model, optimizer=optimizer.adamw, **keep)
        steps, log = self.steps, self.log

        def steps_on_schedule() -> Iterator[int]:
            for step in steps():
                optimizer.follow_schedule()
                yield step

        self.steps = steps_on_schedule
        self.log = lambda metrics: log(metrics | {"lr": optimizer.lr})
        return self.wrapped, optimizer

    @contextmanager
    def timed(self: Any, part: str) -> Iterator[None]:
        start, name = time.perf_counter(), f"time/{part}"
        yield
        self.seconds[name] = self.seconds.get(name, 0) + time.perf_counter() - start

    def open_folder(self: Any) -> Path | None:
        return self.saver.open_folder()[1]

    def open_logs(self: Any) -> None:
        self.saver.open_logs(self.logger)

    def begin(self: Any, model: Backbone) -> None:
        self.model = model
        self.saver.begin(model)

    def scalers(self: Any) -> list[torch.amp.GradScaler]:
        return self.guard.scalers

    def diverged(self: Any, updates: str) -> NoReturn:
        self.save_after_error()
        raise UserError(f"{updates} {DIVERGED}")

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
