"""`Run`: all that a script calls around its loop, in the order of a run. The loop is the script's.

`progress.py` has its state. The work is done in `process/`, `saving/` and `logs/`.
"""

import shlex
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel as DDP
from tqdm import tqdm

from rlhf.batch import Example
from rlhf.data import Data
from rlhf.ddp import gather, rank, world_size
from rlhf.fast.memory import set_training_budget
from rlhf.flags.groups import LOGGED_ROLLOUTS, EvalFlags, GenerativeFlags, TrainingFlags
from rlhf.flags.rollouts import RolloutFlags
from rlhf.kl import moved_too_far
from rlhf.messages import UserError, notice, say
from rlhf.model import Backbone
from rlhf.pretrained.files import USAGE
from rlhf.pretrained.load import choose_device
from rlhf.run.logs.evaluation import evaluation_rows
from rlhf.run.logs.log import Log
from rlhf.run.logs.rollout_log import rollout_rows
from rlhf.run.metrics import (
    conversation_details,
    reward_details,
    sampled_entropy,
)
from rlhf.run.process import active, ranks
from rlhf.run.process.guards import Guard
from rlhf.run.process.ranks import on_main_rank
from rlhf.run.process.signals import Stopped, StopRequest
from rlhf.run.progress import DIVERGED
from rlhf.run.samples import Sample
from rlhf.run.saving.commands import resume_command
from rlhf.run.saving.folder import CannotSave
from rlhf.run.saving.rescue import save_what_is_finished
from rlhf.run.saving.saver import Saver
from rlhf.run.scoring import check_reward

MAX_BAD_UPDATES = 10  # in a row
USE_THE_FLAG = "To compile, drop the call to torch.compile, and give --compile."


@dataclass
class Step:
    """What is noted during a step, for its row in the log."""

    updates_before: int = 0
    started: float = field(default_factory=time.perf_counter)
    seconds: dict[str, float] = field(default_factory=dict)  # of its parts
    samples: list[Sample] = field(default_factory=list)
    scores: list[Any] = field(default_factory=list)
    group_size: int | None = None
    stopped: bool = False  # by --max_step_kl


def describe(model: Backbone, args: TrainingFlags, data: Data) -> str:
    trainable = sum(p.numel() for p in model.parameters() if p.requires_grad)
    # Count 4-bit tensors twice, as `numel` counts their bytes.
    four_bit = [p for p in model.parameters() if type(p).__name__ == "Params4bit"]
    total = sum(p.numel() for p in [*model.parameters(), *four_bit])
    return (
        f"trainable parameters: {trainable:,} of {total:,} ({trainable / total:.2%}), "
        f"on {world_size()} × {model.device.type}, in {str(model.dtype).removeprefix('torch.')}\n"
        f"plan: {len(data.train)} examples, {data.epochs:.3g} epochs, {data.total_steps} steps of "
        f"{args.batch_size}, at a learning rate of {args.learning_rate:g}"
    )


def is_compiled(thing: Any) -> bool:
    return isinstance(thing, torch.nn.Module) and hasattr(thing, "_orig_mod")


class Run:
    def __init__(self, args: TrainingFlags, data: Data, show: tuple[str, ...] = ("loss",)) -> None:
        """Join the other ranks and claim the output folder. The progress bar shows `show`."""
        self.args, self.data, self.total_steps = args, data, data.total_steps
        self.model: Any = None  # the run's result, which `keep` names
        self.current = Step()
        self.stop_request = StopRequest()
        self.logger = Log(show) if rank() == 0 else None
        if isinstance(args, GenerativeFlags):
            check_reward(args, data.scored_prompts)
        ranks.join(choose_device(args))
        if world_size() > 1 and len(set(gather(data.rows_digest))) > 1:
            raise UserError(
                "the ranks have read different rows, or the same rows in another order, so one "
                "would train on what another holds out. Seed any shuffle or random choice in the "
                "function that makes the rows, and give every machine the same files."
            )
        self.saver = Saver(args, data)
        self.progress = self.saver.progress
        self.guard = Guard(self.saver.kept, self.saver.names, self.progress.counts)

    @property
    def step(self) -> int:
        """The step under way, or else the last."""
        return self.progress.step

    def keep(self, **things: Any) -> None:
        """Save these in checkpoints and, if the run is resuming, restore them now.

        The first model is the run's result. The rest may be models, optimizers, anything else with
        a `state_dict`, tensors, dicts, lists and plain objects. Call it again to add more.
        That first model gets its weights back only when the steps begin, so a `Reference` or any
        other copy that is made before them is of the starting weights, as in a fresh run.
        """
        things = {name: x.module if isinstance(x, DDP) else x for name, x in things.items()}
        if self.model is None:
            self.model = next((x for x in things.values() if isinstance(x, Backbone)), None)
            if self.model is None:
                hint = f" {USE_THE_FLAG}" * any(map(is_compiled, things.values()))
                raise UserError(
                    f"run.keep needs the model to save. Give it in the first call.{hint}"
                )
            self.saver.begin(self.model)
            say(describe(self.model, self.args, self.data))
            if self.progress.checkpoint:
                say(f"resuming from {self.progress.checkpoint}")
        self.saver.add(things)
        for thing in things.values():
            if isinstance(thing, torch.optim.Optimizer):
                thing.register_step_pre_hook(self.guard.before_step)
        # Under --overwrite_output_dir, the old result stays in place until `log` has seen a step.
        if self.progress.start == "resumed" or not self.progress.found_result:
            self.open_logs()
        active.set(self)

    def open_logs(self) -> None:
        on_main_rank(lambda: self.saver.open_logs(self.logger))

    def steps(self) -> Iterator[int]:
        """The steps still to do, counted from 1. After SIGTERM or Ctrl-C it saves and exits.

        Each step seeds torch's generator afresh, so that dropout is the same after a resume.
        """
        if self.model is None:
            raise UserError("the run has no model to save. Call run.keep before run.steps.")
        if self.model.dtype == torch.float16 and not self.guard.scalers:
            raise UserError(
                "float16 gradients underflow without loss scaling. Give run.keep the GradScaler."
            )
        if is_compiled(self.model.net):
            notice(f"torch.compile(policy.net) has no effect, as we call its parts. {USE_THE_FLAG}")
        self.saver.restore_model()
        models = [x for x in self.saver.kept.values() if isinstance(x, Backbone)]
        shards = world_size() if self.args.shard_optimizer else 1
        is_resumed = self.progress.start == "resumed"
        set_training_budget(models, self.args.gradient_checkpointing, shards, is_resumed)
        self.stop_request.listen()
        # The schedule also advances in a step with no update, which torch warns about.
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
        bar = tqdm(initial=self.step, total=self.total_steps, unit="step", disable=rank() != 0)
        if self.logger:
            self.logger.bar = bar
        try:
            while self.step < self.total_steps:
                self.progress.step += 1
                rng = np.random.RandomState([self.args.seed, self.step, rank()])
                torch.manual_seed(rng.randint(2**31 - 1))
                self.current = Step(self.progress.counts.updates)
                yield self.step
                self.end_step()
        except BaseException:  # after a normal end, signals wait until `save_model` is done
            self.stop_request.stop_listening()
            raise
        finally:
            bar.close()

    def end_step(self) -> None:
        progress = self.progress
        progress.finished, taken = self.step, self.step - progress.first
        if self.model.device.type == "mps" and torch.backends.mps.is_built():
            torch.mps.empty_cache()  # or it keeps a graph for every shape that it has seen
        if taken == 1:
            self.guard.report_untrained()
        if taken.bit_count() == 1:  # after 1, 2, 4, 8, … steps
            self.guard.check()
        if self.step < self.total_steps and (number := self.stop_request.on_any_rank()):
            with self.saving_after_errors():
                raise Stopped(number)
        if progress.saved < self.step < self.total_steps and self.saver.is_overdue():
            self.save_rolling()

    def count_skipped(self, loss: float, grad_norm: float) -> None:
        """Record an update that the script did not take. Too many that are not finite stop it."""
        loss_scale = max((scaler.get_scale() for scaler in self.guard.scalers), default=1)
        self.progress.counts.skip(loss, grad_norm, loss_scale)
        if self.progress.counts.bad_in_a_row >= MAX_BAD_UPDATES:
            with self.saving_after_errors():
                raise UserError(f"{MAX_BAD_UPDATES} updates in a row {DIVERGED}")

    def stops_early(self, stats: dict[str, float]) -> bool:
        """Whether π has moved too far from π_old to take this update, or any more in this step.

        `stats` are those of `ppo_policy_loss`, over the whole minibatch.
        """
        args = self.args
        assert isinstance(args, RolloutFlags)
        kl, ratio = stats["ppo/policy/approxkl"], stats["ppo/policy/ratio"]
        is_beyond = {
            "max_step_kl": 0 < args.max_step_kl < kl,
            "ratio_threshold": ratio > args.ratio_threshold,
            "target_kl": args.early_stopping
            and moved_too_far(stats["ppo/policy/policykl"], args.target_kl),
        }
        if limit := next(filter(is_beyond.get, is_beyond), None):
            self.count_stopped(kl, limit)
        return bool(limit)

    def count_stopped(self, kl: float, limit: str = "max_step_kl") -> None:
        """Record that this step takes no more updates, as they have moved the policy by `kl`."""
        self.current.stopped = True
        notice(
            f"step {self.step} stops updating, as it has passed --{limit}. The KL per token from "
            f"the policy that sampled is {kl:.2g}. If most steps stop, lower --learning_rate."
        )

    def lap(self, part: str) -> None:
        """Add to `time/PART` the seconds since the last lap, or since the step began."""
        name, seconds = f"time/{part}", self.current.seconds
        uncounted = time.perf_counter() - self.current.started - sum(seconds.values())
        seconds[name] = seconds.get(name, 0) + uncounted

    def log(self, metrics: dict[str, float]) -> None:
        """Record the step that has just been taken."""
        self.progress.finished, now, counts = self.step, self.current, self.progress.counts
        if self.model.device.type != "cpu":
            torch.accelerator.synchronize()  # or the optimizer's time would go to the next step
        if not self.logger:
            return
        row = {name: x.item() if torch.is_tensor(x) else x for name, x in metrics.items()}
        row = sampled_entropy(now.samples) | row  # the script's own wins
        row |= reward_details(now.samples) | conversation_details(now.samples)
        row |= now.seconds | {"skipped_steps": counts.skipped}
        row |= {"stopped_early": 1} if now.stopped else {}
        row["step_time"] = time.perf_counter() - now.started
        ended = [sample.completion.ended for sample in now.samples]
        row |= self.logger.signal_watch.see(now.scores, now.group_size, ended)
        with self.writing_logs(may_open=not counts.all_skipped):
            self.logger.step(self.step, row)

    @contextmanager
    def writing_logs(self, may_open: bool = False) -> Iterator[None]:
        with self.saving_after_errors():
            if self.logger and (may_open or self.logger.folder):
                self.saver.open_logs(self.logger)
            yield

    def log_rollouts(
        self,
        samples: list[Sample],
        scores: Tensor | list[Any],
        *,
        group_size: int | None = None,
        examples: list[Example] | None = None,
        **per_token: Tensor | None,
    ) -> None:
        """Keep a few samples in rollouts.jsonl, with named [N] tensors over all their tokens.

        `group_size` says that scores count only against the others in their group. `examples` are
        the sequences that the tensors cover, if those begin before the samples' own completions.
        """
        if not self.logger:
            return
        scores = scores.tolist() if isinstance(scores, Tensor) else scores
        examples = examples or [sample.as_example() for sample in samples]
        tensors = {name: x for name, x in per_token.items() if x is not None}
        limit = (
            self.args.num_logged_rollouts if isinstance(self.args, EvalFlags) else LOGGED_ROLLOUTS
        )
        rows = rollout_rows(self.data.tokenizer, samples, scores, examples, tensors, limit)
        with self.writing_logs():
            self.logger.rollouts(self.step, rows)
        self.current.samples += samples
        self.current.scores += scores
        self.current.group_size = group_size

    def log_eval(
        self,
        metrics: dict[str, float],
        samples: list[Sample] | None = None,
        rewards: list[Any] | None = None,
    ) -> None:
        """Record an evaluation. A summary of the rewards joins it, once for each set of tags."""
        if self.saver.weights_from or self.progress.start == "finished":
            return  # a script that evaluates without asking `eval_due` has repeated an earlier one
        metrics, rows = evaluation_rows(metrics, samples or [], rewards)
        self.progress.evaluated = self.step
        if self.logger:
            with self.writing_logs():
                self.logger.evaluation(self.step, metrics, rows)

    def eval_due(self) -> bool:
        """True before the first step, every `--eval_steps` and after the last."""
        progress = self.progress
        is_repeat = (
            progress.start == "resumed" and progress.first == progress.evaluated == self.step
        )
        if progress.start == "finished" or is_repeat:
            return False  # the run that this one continues has done it
        every = self.args.eval_steps
        is_due = self.step in (0, self.total_steps) or bool(every and self.step % every == 0)
        if is_due:
            self.saver.restore_model()
        return is_due

    def checkpoint_due(self) -> bool:
        every = self.args.save_steps
        return bool(every) and (self.step % every == 0 or self.step == self.total_steps)

    def save_checkpoint(self) -> None:
        if self.step <= self.progress.saved and self.step != 0:
            return
        with self.saving_after_errors():
            try:
                self.write_checkpoint(self.step, self.args.save_total_limit)
            except CannotSave as error:
                if self.step < self.total_steps:
                    raise
                # The final model is smaller, and matters more.
                notice(f"going on without the last checkpoint: {str(error).partition('. ')[0]}")

    def save_rolling(self) -> None:
        """Nobody asked for this checkpoint, so a disk too small for it must not end the run."""
        saved = self.progress.saved
        try:
            self.write_checkpoint(self.step, limit=None, rolling=True)
        except CannotSave as error:
            notice(f"going on without a rolling checkpoint: {str(error).partition('. ')[0]}")
            self.progress.saved, self.saver.saved_at = saved, time.monotonic()

    def write_checkpoint(self, step: int, limit: int | None, rolling: bool = False) -> None:
        if self.progress.counts.all_skipped and self.progress.found_result:
            return  # an untrained model must not replace the earlier result
        self.progress.saved = step  # even if it fails, so that the error leads to no second try
        self.guard.check()
        self.open_logs()
        self.saver.checkpoint(step, limit, rolling)

    def save_model(self) -> Path:
        """Write the final model, show what changed, and end the run. Returns the output folder."""
        self.saver.restore_model()
        if self.progress.start == "finished":
            return self.leave_finished()
        try:
            with self.saving_after_errors():
                self.progress.counts.refuse_if_mostly_bad()
                self.progress.saved = self.step  # a checkpoint would fail where this has failed
                self.guard.check()
                self.open_logs()
                if writes := bool(self.total_steps or self.args.merge_lora):
                    # After a `break`, the step under way counts if it has changed the weights.
                    steps = self.step if self.has_updated() else self.progress.finished
                    on_main_rank(lambda: self.saver.final_model(steps))
                    on_main_rank(self.saver.folder.remove_rolling)
        finally:
            active.set(None)
            self.stop_request.stop_listening()
        if self.logger:
            self.logger.summary()
        if (counts := self.progress.counts).skipped:
            notice(f"{counts.skipped} of {counts.skipped + counts.updates} updates were skipped")
        path = self.saver.folder.path
        report = shlex.join(["rlhf.report", str(path), "--output_file", str(path / "report.html")])
        done = "saved" if writes else "evaluated, and wrote the logs"
        say(f"\n{done} to {path}. To see what the run did:\npython -m {report}")
        self.close()
        return path

    def has_updated(self) -> bool:
        """Whether the step under way has changed the weights."""
        return self.progress.counts.updates > self.current.updates_before

    def leave_finished(self) -> Path:
        """Nothing has trained, so nothing is written, unless a merge has yet to be made."""
        folder = self.saver.folder
        if self.args.merge_lora and on_main_rank(folder.has_adapter):
            steps = on_main_rank(lambda: folder.read(USAGE).get("steps", self.total_steps))
            on_main_rank(lambda: self.saver.final_model(steps))
        say(f"the run in {folder.path} is finished")
        self.close()
        return folder.path

    @contextmanager
    def saving_after_errors(self) -> Iterator[None]:
        """The one path of every abnormal exit: save the finished steps, and then raise."""
        try:
            yield
        except Exception as error:
            if self.logger and self.logger.bar is not None:
                self.logger.bar.close()
            save_what_is_finished(self, error)
            if not isinstance(error, Stopped):
                raise
            when = "after" if self.progress.finished == self.step else "during"
            say(f"stopped {when} step {self.step}. To go on:\n{resume_command(self.args)}")
            self.close()
            raise SystemExit(128 + error.args[0]) from None

    def close(self) -> None:
        active.set(None)
        self.stop_request.stop_listening()
        if self.logger:
            self.logger.close()
        self.saver.folder.lock.release(force=True)
        gather(None)
