"""`Run`: the services that a training loop calls on. The loop itself is the script's."""

import shlex
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from rlhf.batch import Batch, Example
from rlhf.data import Data
from rlhf.flags.groups import GenerativeFlags, TrainingFlags, world_size
from rlhf.messages import UserError, is_main_rank, notice, say
from rlhf.model import Trunk
from rlhf.pretrained.load import choose_device
from rlhf.pretrained.source import CARD, Source, read_json, write_json
from rlhf.pretrained.speedups import add_embedding_rows_in_place
from rlhf.run import distributed, settings
from rlhf.run.distributed import gather, rank, together
from rlhf.run.folder import STATE, Folder
from rlhf.run.log import Log
from rlhf.run.optimizer import Optimizer, lr_factor
from rlhf.run.sampler import Sample, check_reward
from rlhf.run.saving import Saver
from rlhf.run.stopping import StopRequest


class Run:
    def __init__(self, args: TrainingFlags, data: Data, show: tuple[str, ...] = ("loss",)) -> None:
        """Join the other ranks and claim the output folder. The progress bar shows `show`."""
        self.args, self.data, self.show = args, data, show
        self.step, self.total_steps = 0, data.total_steps
        self.stop_request = StopRequest()
        self.logger: Log | None = None
        if isinstance(args, GenerativeFlags):
            check_reward(args)
        distributed.join(choose_device(args))
        args.output_dir = args.output_dir or gather(str(Folder.new(Path(sys.argv[0]).stem)))[0]
        self.folder = Folder(Path(args.output_dir))
        self.checkpoint = together(self.open_folder, main_only=True)
        self.saved_step = 0
        if world_size() > 1 and (args.shard_optimizer or self.checkpoint):
            token = together(self.folder.sign, main_only=True)
            together(lambda: self.folder.check_signature(token))

    def open_folder(self) -> Path | None:
        """Returns the checkpoint to resume from, if any."""
        args, folder, source = self.args, self.folder, Source.of(self.args)
        judge = getattr(args, "reward_model_name_or_path", None)
        for start in filter(None, (source.base, source.adapter, judge)):
            path = Path(start).resolve()
            inside = path.parent if path.name.startswith("checkpoint-") else path
            if inside == folder.path.resolve():
                raise UserError(
                    f"saving would replace the model in {start}. Give another --output_dir."
                )
        folder.claim(may_hold_result=args.resume or args.overwrite_output_dir)
        if not args.resume:
            return None
        checkpoint = folder.newest_whole_checkpoint()
        if checkpoint:
            settings.check_unchanged(read_json(checkpoint / STATE), args, self.data, checkpoint)
        elif folder.has_model():  # starting again is harmless only if it gives the same model
            record = folder.path / "args.json"
            stored = read_json(record) if record.exists() else {}
            settings.check_unchanged(
                stored.get("run", {}) | {"settings": stored}, args, self.data, folder.path
            )
        card = read_json(folder.path / CARD) if (folder.path / CARD).exists() else {}
        if card.get("steps", 0) > self.total_steps:  # it can be newer than every checkpoint
            raise UserError(
                f"resuming would replace the model of {card['steps']} steps in {folder.path} with "
                f"one of {self.total_steps}. Raise --max_steps, or give another --output_dir."
            )
        return checkpoint

    def start(self, model: Trunk, **keep: Any) -> tuple[nn.Module, Optimizer]:
        """Returns the model wrapped for DDP, and its optimizer, both resumed if need be.

        Checkpoints also save and restore the attributes of each object in `keep`.
        """
        self.model = model
        self.optimizer = optimizer = Optimizer(model, self.args)
        trainable = sum(p.numel() for p in optimizer.parameters.values())
        packed = [p for p in model.parameters() if type(p).__name__ == "Params4bit"]  # two a byte
        total = sum(p.numel() for p in [*model.parameters(), *packed])
        say(
            f"trainable parameters: {trainable:,} of {total:,} ({trainable / total:.2%}); "
            f"{self.total_steps} steps of {self.args.batch_size} on {world_size()} × "
            f"{model.device.type}, in {str(model.dtype).removeprefix('torch.')}"
        )
        self.saver = Saver(self.args, self.data, self.folder, model, optimizer, keep)
        if self.checkpoint:
            self.step = self.saver.restore(self.checkpoint)
            say(f"resuming from {self.checkpoint}")
        self.wrapped = distributed.wrap(model)
        optimizer.zero_grad()
        add_embedding_rows_in_place(model)
        together(self.open_logs, main_only=True)
        return self.wrapped, optimizer

    def open_logs(self) -> None:
        self.folder.clear_aside()
        if not self.args.resume:  # only now, so that a run that fails to start destroys nothing
            self.folder.remove_model()
            self.folder.remove_checkpoints()
        record = settings.record(self.args, self.data)
        with self.folder.writing() as aside:
            write_json(aside / "args.json", record)
            (aside / "args.json").replace(self.folder.path / "args.json")
        self.logger = Log(self.folder.path, self.step, self.args.report_to, record)

    def steps(self) -> Iterator[int]:
        """The steps still to do, counted from 1. After SIGTERM or Ctrl-C it saves and exits."""
        args, total = self.args, self.total_steps
        self.stop_request.listen()
        self.bar = tqdm(initial=self.step, total=total, unit="step", disable=not is_main_rank())
        try:
            while self.step < total:
                self.step += 1
                self.optimizer.lr = args.learning_rate * lr_factor(args, self.step, total)
                rng = np.random.RandomState([args.seed, self.step, rank()])
                torch.manual_seed(rng.randint(2**31 - 1))  # only LoRA's dropout draws from it
                self.started = time.perf_counter()
                yield self.step
                if self.step < total and (number := self.stop_request.on_any_rank()):
                    self.stop(number)
        except BaseException:  # otherwise it goes on listening, to protect the final save
            self.stop_request.stop_listening()
            raise
        finally:
            self.bar.close()

    def stop(self, signal_number: int) -> NoReturn:
        if self.saved_step < self.step:
            self.save_checkpoint()
        self.bar.close()
        command = shlex.join(settings.resume_command(self.args))
        say(f"stopped after step {self.step}. To go on:\n{command}")
        self.close()
        raise SystemExit(128 + signal_number)

    def micro_batches(self, examples: list[Example], include_prompt: bool = False) -> Iterator[Any]:
        """This rank's share of the examples, as batches. Only the last one's backward reduces."""
        parts = distributed.split(examples, self.args.micro_batch_tokens, self.model.packed)
        no_sync = getattr(self.wrapped, "no_sync", nullcontext)
        for part in parts:
            with nullcontext() if part is parts[-1] else no_sync():
                yield self.model.collate(part, include_prompt)

    @torch.no_grad()
    def per_token(
        self, examples: list[Example], compute: Callable[[Batch], list[Tensor]]
    ) -> Tensor:
        """From K tensors [N] for each batch to [K, N] for all the examples, on every rank."""
        index = {example: i for i, example in enumerate(examples)}
        own: dict[int, np.ndarray] = {}
        for batch in self.micro_batches(examples):
            lengths = [example.n_answer_tokens for example in batch.examples]
            pieces = torch.stack(compute(batch)).cpu().split(lengths, dim=1) if lengths else ()
            own |= {
                index[e]: piece.numpy() for e, piece in zip(batch.examples, pieces, strict=True)
            }
        merged = {i: piece for share in gather(own) for i, piece in share.items()}
        return torch.from_numpy(np.concatenate([merged[i] for i in range(len(examples))], axis=1))

    def log(self, metrics: dict[str, float]) -> None:
        """Record the step that has just been taken."""
        if self.model.device.type != "cpu":
            torch.accelerator.synchronize()  # or the optimizer's time would go to the next step
        if self.logger:
            optimizer, seconds = self.optimizer, time.perf_counter() - self.started
            own = {"lr": optimizer.lr, "skipped_steps": optimizer.skipped, "step_time": seconds}
            self.logger.metrics(self.step, metrics | own)
            self.bar.set_postfix(
                {name: f"{metrics[name]:.3g}" for name in self.show}, refresh=False
            )
            self.bar.update()

    def log_eval(self, metrics: dict[str, float], samples: list[Sample] | None = None) -> None:
        """Record an evaluation. The samples' mean reward joins it, once for each set of tags."""
        metrics = {f"eval/{name}": x for name, x in metrics.items() if name != "tokens"}
        rows = []
        rewards: dict[str, list[float]] = {}
        for sample in samples or []:
            texts = {"prompt": sample.prompt.text, "completion": sample.completion.text}
            rows.append(texts | {"reward": sample.reward} | sample.tags)
            if sample.reward is not None:
                suffix = "".join(f"@{name}={value:g}" for name, value in sample.tags.items())
                rewards.setdefault(f"eval/reward{suffix}", []).append(sample.reward)
        metrics |= {name: statistics.fmean(values) for name, values in rewards.items()}
        if self.logger:
            self.logger.evaluation(self.step, metrics, rows)

    def eval_due(self) -> bool:
        """True before the first step, every `--eval_steps` and after the last."""
        every = self.args.eval_steps
        return self.step in (0, self.total_steps) or bool(every and self.step % every == 0)

    def checkpoint_due(self) -> bool:
        every = self.args.save_steps
        return bool(every) and (self.step % every == 0 or self.step == self.total_steps)

    def save_checkpoint(self) -> None:
        if self.logger:
            self.logger.sync()  # the logs on disk must reach at least as far as the checkpoint
        self.saver.checkpoint(self.step)
        self.saved_step = self.step

    def save_model(self) -> None:
        """Write the final model, show what changed, and end the run."""
        try:
            together(self.saver.final_model, main_only=True)
        finally:
            self.stop_request.stop_listening()
        if self.logger:
            self.logger.summary()
        if self.optimizer.skipped:
            notice(f"{self.optimizer.skipped} updates were skipped")
        say(f"\nsaved to {self.folder.path}")
        self.close()

    def close(self) -> None:
        if self.logger:
            self.logger.close()
        self.folder.lock.release(force=True)
        gather(None)
