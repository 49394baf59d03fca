"""`Run`: the output folder, the step counter, logs and checkpoints. The loop is the script's."""

import shlex
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel as DDP
from tqdm import tqdm

from rlhf.batch import Example
from rlhf.data import Data
from rlhf.ddp import gather, rank, world_size
from rlhf.fast.memory import set_training_budget
from rlhf.flags.groups import LOGGED_ROLLOUTS, GenerativeFlags, RolloutFlags, TrainingFlags
from rlhf.kl import moved_too_far
from rlhf.messages import UserError, first_line, notice, say
from rlhf.model import Backbone
from rlhf.pretrained.files import USAGE
from rlhf.pretrained.load import choose_device
from rlhf.run import active, ranks
from rlhf.run.commands import evaluation_commands, resume_command
from rlhf.run.folder import CannotSave
from rlhf.run.guards import Guard
from rlhf.run.log import Log
from rlhf.run.metrics import (
    conversation_details,
    degeneration,
    reward_details,
    reward_summary,
    sampled_entropy,
)
from rlhf.run.ranks import all_ranks_reach, on_main_rank
from rlhf.run.rollout_log import rollout_rows
from rlhf.run.samples import Sample, variants
from rlhf.run.saving import Saver
from rlhf.run.scoring import check_reward
from rlhf.run.signals import Stopped, StopRequest

MAX_BAD_UPDATES = 10  # in a row
DIVERGED = "were not finite. Lower --learning_rate, or try --torch_dtype float32."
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
        self.step = 0  # the one under way, or else the last
        self.finished_step, self.evaluated_step = 0, -1  # the last step of each kind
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
        self.guard = Guard(self.saver.kept, self.saver.names)
        if self.saver.is_finished:
            self.step = self.finished_step = self.saver.saved_step = self.total_steps
        if self.saver.resumes_from:
            self.step = self.finished_step = self.saver.first_step
            stored = {"evaluated_step": self.step, "updates": self.step, "not_finite": 0}
            stored |= self.saver.earlier  # format 1 lacks the three above
            self.evaluated_step, counts = stored["evaluated_step"], vars(self.guard.counts)
            counts.update({name: stored[name] for name in counts})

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
            if self.saver.resumes_from:
                say(f"resuming from {self.saver.resumes_from}")
        self.saver.add(things)
        for thing in things.values():
            if isinstance(thing, torch.optim.Optimizer):
                thing.register_step_pre_hook(self.guard.before_step)
        # Under --overwrite_output_dir, the old result stays in place until `log` has seen a step.
        if self.saver.resumes_from or not self.saver.holds_result:
            on_main_rank(lambda: self.saver.open_logs(self.logger))
        active.set(self)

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
        set_training_budget(models, self.args.gradient_checkpointing, shards)
        self.stop_request.listen()
        # The schedule also advances in a step with no update, which torch warns about.
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
        bar = tqdm(initial=self.step, total=self.total_steps, unit="step", disable=rank() != 0)
        if self.logger:
            self.logger.bar = bar
        try:
            while self.step < self.total_steps:
                self.step += 1
                rng = np.random.RandomState([self.args.seed, self.step, rank()])
                torch.manual_seed(rng.randint(2**31 - 1))
                self.current = Step(self.guard.counts.updates)
                yield self.step
                if self.model.device.type == "mps" and torch.backends.mps.is_built():
                    torch.mps.empty_cache()  # or it keeps a graph for every shape that it has seen
                self.finished_step, taken = self.step, self.step - self.saver.first_step
                if taken == 1:
                    self.guard.report_untrained()
                if taken.bit_count() == 1:  # after 1, 2, 4, 8, … steps
                    self.guard.check()
                if self.step < self.total_steps and (number := self.stop_request.on_any_rank()):
                    bar.close()
                    self.stop(number)
                if self.saver.saved_step < self.step < self.total_steps and self.saver.is_overdue():
                    self.save_rolling()
        except BaseException:  # after a normal end, signals wait until `save_model` is done
            self.stop_request.stop_listening()
            raise
        finally:
            bar.close()

    def count_skipped(self, loss: float, grad_norm: float) -> None:
        """Record an update that the script did not take. Too many that are not finite stop it."""
        loss_scale = max((scaler.get_scale() for scaler in self.guard.scalers), default=1)
        self.guard.counts.skip(loss, grad_norm, loss_scale)
        if self.guard.counts.bad_in_a_row >= MAX_BAD_UPDATES:
            self.save_after_error()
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
        self.finished_step, now, counts = self.step, self.current, self.guard.counts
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
        limit = getattr(self.args, "num_logged_rollouts", LOGGED_ROLLOUTS)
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
        if self.saver.weights_from or self.saver.is_finished:
            return  # a script that evaluates without asking `eval_due` has repeated an earlier one
        samples, rows = samples or [], []
        metrics = metrics | conversation_details(samples)
        metrics = {f"eval/{name}": x for name, x in metrics.items() if name != "tokens"}
        by_tags: dict[str, list[tuple[Sample, float]]] = {}
        rewards, prompts = rewards or [s.reward for s in samples], [s.prompt for s in samples]
        keys = variants(prompts, [prompt.text for prompt in prompts])
        for sample, reward, key in zip(samples, rewards, keys, strict=True):
            texts = {"prompt": sample.prompt.text, "completion": sample.text} | key
            parts = {"reward_parts": sample.reward_parts} if sample.reward_parts else {}
            rows.append(texts | {"reward": reward} | parts | sample.tags)
            if reward is not None:
                suffix = "".join(f"@{name}={value:g}" for name, value in sample.tags.items())
                by_tags.setdefault(suffix, []).append((sample, reward))
        for suffix, scored in by_tags.items():
            tagged = [sample for sample, _ in scored]
            summary = reward_summary(tagged, [float(x) for _, x in scored]) | degeneration(tagged)
            metrics |= {f"eval/{name}{suffix}": x for name, x in summary.items()}
        self.evaluated_step = self.step
        if self.logger:
            with self.writing_logs():
                self.logger.evaluation(self.step, metrics, rows)

    def eval_due(self) -> bool:
        """True before the first step, every `--eval_steps` and after the last."""
        is_first = bool(self.saver.resumes_from) and self.step == self.saver.first_step
        if self.saver.is_finished or (is_first and self.step == self.evaluated_step):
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
        if self.step <= self.saver.saved_step and self.step != 0:
            return
        try:
            self.write_checkpoint(self.step, self.args.save_total_limit)
        except CannotSave as error:
            if self.step < self.total_steps:
                self.give_up()
                raise
            # The final model is smaller, and matters more.
            notice(f"going on without the last checkpoint: {str(error).partition('. ')[0]}")

    def give_up(self) -> None:
        """After an error: if this run has saved nothing, the earlier result returns."""
        if self.logger and self.saver.folder.bring_result_back():
            self.saver.saved_step = self.total_steps  # nothing may now be saved over that result
            self.logger.close()

    def save_rolling(self) -> None:
        """Nobody asked for this checkpoint, so a disk too small for it must not end the run."""
        saved_step = self.saver.saved_step
        try:
            self.write_checkpoint(self.step, limit=None, rolling=True)
        except CannotSave as error:
            notice(f"going on without a rolling checkpoint: {str(error).partition('. ')[0]}")
            self.saver.saved_step, self.saver.saved_at = saved_step, time.monotonic()

    def write_checkpoint(self, step: int, limit: int | None, rolling: bool = False) -> None:
        if self.guard.counts.all_skipped and self.saver.holds_result:
            return  # an untrained model must not replace the earlier result
        self.saver.saved_step = step  # even if it fails, so that the error leads to no second try
        self.guard.check()
        on_main_rank(lambda: self.saver.open_logs(self.logger))
        progress = {"step": step, "evaluated_step": self.evaluated_step, "rolling": rolling}
        self.saver.checkpoint(progress | asdict(self.guard.counts), limit)

    @contextmanager
    def saving_after_errors(self) -> Iterator[None]:
        """An error, or a signal that interrupts a user's function, saves the finished steps."""
        try:
            yield
        except Exception as error:
            self.save_after_error()
            if not isinstance(error, Stopped):
                raise
            notice(f"stopped during step {self.step}, which --resume will repeat")
            self.say_how_to_evaluate()
            self.close()
            raise SystemExit(128 + error.args[0]) from None

    def save_after_error(self) -> None:
        """Save the steps that are finished and, if that is all of them, the final model.

        Saving needs every rank, so it is given up if the others do not fail too.
        """
        step, counts = self.finished_step, self.guard.counts
        try:
            if step <= self.saver.saved_step or counts.all_skipped:
                return
            if not all_ranks_reach(f"error after step {step}"):
                return
            try:
                self.write_checkpoint(step, limit=None)
            finally:  # the model is smaller than a checkpoint, so it may fit where that did not
                if step == self.total_steps and counts.not_finite <= counts.updates:
                    self.guard.check()
                    on_main_rank(lambda: self.saver.final_model(step, complete=False))
            part_way = step < self.step and counts.updates > self.current.updates_before
            also = ", and some updates of the next, which will be repeated" if part_way else ""
            command = resume_command(self.args)
            notice(f"saved {step} finished steps{also}. To go on:\n{command}")
        except Exception as error:  # reported here, so that the first error is the one raised
            notice(f"could not save the finished steps: {first_line(error)}")
        finally:
            self.give_up()

    def say_how_to_evaluate(self) -> None:
        if (checkpoint := self.saver.folder.path / f"checkpoint-{self.saver.saved_step}").exists():
            say(f"To evaluate what is saved:\n{evaluation_commands(self.args, checkpoint)}")

    def stop(self, signal_number: int) -> NoReturn:
        self.save_checkpoint()
        self.say_how_to_evaluate()
        say(f"stopped after step {self.step}. To go on:\n{resume_command(self.args)}")
        self.close()
        raise SystemExit(128 + signal_number)

    def save_model(self) -> Path:
        """Write the final model, show what changed, and end the run. Returns the output folder."""
        self.saver.restore_model()
        if self.saver.is_finished:
            return self.leave_finished()
        counts = self.guard.counts
        of_all = f"of {counts.skipped + counts.updates} updates"
        try:
            if counts.not_finite > counts.updates:
                self.save_after_error()
                raise UserError(f"{counts.not_finite} {of_all} {DIVERGED}")
            if counts.all_skipped:
                raise UserError(
                    f"all {counts.skipped} updates were skipped, so there is no model to save. If "
                    "they overflowed float16, take more steps or try --torch_dtype float32."
                )
            self.guard.check()
            on_main_rank(lambda: self.saver.open_logs(self.logger))
            if writes := bool(self.total_steps or self.args.merge_lora):
                # After a `break`, the step under way counts if it has changed the weights.
                changed = counts.updates > self.current.updates_before
                steps = self.step if changed else self.finished_step
                on_main_rank(lambda: self.saver.final_model(steps))
                on_main_rank(self.saver.folder.remove_rolling)
        except UserError:
            self.give_up()
            raise
        finally:
            active.set(None)
            self.stop_request.stop_listening()
        if self.logger:
            self.logger.summary()
        if counts.skipped:
            notice(f"{counts.skipped} {of_all} were skipped")
        path = self.saver.folder.path
        report = shlex.join(["rlhf.report", str(path), "--output_file", str(path / "report.html")])
        done = "saved" if writes else "evaluated, and wrote the logs"
        say(f"\n{done} to {path}. To see what the run did:\npython -m {report}")
        self.close()
        return path

    def leave_finished(self) -> Path:
        """Nothing has trained, so nothing is written, unless a merge has yet to be made."""
        folder = self.saver.folder
        if self.args.merge_lora and on_main_rank(folder.has_adapter):
            steps = on_main_rank(lambda: folder.read(USAGE).get("steps", self.total_steps))
            on_main_rank(lambda: self.saver.final_model(steps))
        say(f"the run in {folder.path} is finished")
        self.close()
        return folder.path

    def close(self) -> None:
        active.set(None)
        self.stop_request.stop_listening()
        if self.logger:
            self.logger.close()
        self.saver.folder.lock.release(force=True)
        gather(None)
