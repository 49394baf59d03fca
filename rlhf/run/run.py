"""`Run`: the services that a training loop calls on. The loop itself is the script's."""

import shlex
import signal
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from tqdm import tqdm

from rlhf.batch import Batch, Example
from rlhf.data import Data
from rlhf.flags.groups import GenerativeFlags, SamplingFlags, TrainingFlags, world_size
from rlhf.messages import UserError, is_main_rank, notice, say
from rlhf.model import Trunk
from rlhf.pretrained.load import choose_device
from rlhf.pretrained.save import restore_weights, save_merged, save_model
from rlhf.pretrained.source import FORMAT, Source, read_json, write_json
from rlhf.pretrained.speedups import add_embedding_rows_in_place
from rlhf.run import distributed, settings
from rlhf.run.distributed import gather, rank, together
from rlhf.run.folder import STATE, Folder
from rlhf.run.log import Log
from rlhf.run.optimizer import Optimizer, lr_factor
from rlhf.run.sampler import Sample, check_reward

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Run:
    def __init__(self, args: TrainingFlags, data: Data, show: tuple[str, ...] = ("loss",)) -> None:
        """Join the other ranks and claim the output folder. The progress bar shows `show`."""
        self.args, self.data, self.show = args, data, show
        self.step, self.total_steps = 0, data.total_steps
        self.signal = 0  # the one that asked this rank to stop
        self.stopping = 0  # the one on which all ranks have agreed to stop
        self.handlers: dict[Any, Any] = {}  # those from before the loop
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
        args, folder, source = self.args, self.folder, Source.of(self.args)
        for start in filter(None, (source.base, source.adapter)):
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
        return checkpoint

    def start(self, model: Trunk, **keep: Any) -> tuple[nn.Module, Optimizer]:
        """Returns the model wrapped for DDP, and its optimizer, both resumed if need be.

        Checkpoints also save and restore the attributes of each object in `keep`.
        """
        self.model, self.keep = model, keep
        self.optimizer = optimizer = Optimizer(model, self.args)
        trainable = sum(p.numel() for p in optimizer.parameters.values())
        total = sum(
            p.numel() * (2 if type(p).__name__ == "Params4bit" else 1) for p in model.parameters()
        )
        say(
            f"trainable parameters: {trainable:,} of {total:,} ({trainable / total:.2%}); "
            f"{self.total_steps} steps of {self.args.batch_size} on {world_size()} × "
            f"{model.device.type}, in {str(model.dtype).removeprefix('torch.')}"
        )
        if self.checkpoint:
            self.restore(self.checkpoint)
        self.wrapped = distributed.wrap(model)
        optimizer.zero_grad()
        add_embedding_rows_in_place(model)
        together(self.open_logs, main_only=True)
        return self.wrapped, optimizer

    def restore(self, checkpoint: Path) -> None:
        state = read_json(checkpoint / STATE)
        restore_weights(self.model, self.args, checkpoint)
        for path in checkpoint.glob("optimizer-*.safetensors"):
            with safe_open(path, "pt") as file:
                self.optimizer.load_state(file)
        self.step = state["step"]
        self.optimizer.skipped, self.optimizer.bad_in_a_row = (
            state["skipped"],
            state["bad_in_a_row"],
        )
        for name, kept in self.keep.items():
            vars(kept).update(state["kept"][name])
        say(f"resuming from {checkpoint}")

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
        self.handlers = {n: signal.signal(n, self.request_stop) for n in STOP_SIGNALS}
        self.bar = tqdm(
            initial=self.step, total=self.total_steps, unit="step", disable=not is_main_rank()
        )
        try:
            for self.step in range(self.step + 1, self.total_steps + 1):  # noqa: B020
                self.optimizer.lr = self.args.learning_rate * lr_factor(
                    self.args, self.step, self.total_steps
                )
                # Only LoRA's dropout draws from torch's generator.
                torch.manual_seed(
                    int(
                        np.random.RandomState([self.args.seed, self.step, rank()]).randint(
                            2**31 - 1
                        )
                    )
                )
                self.started = time.perf_counter()
                yield self.step
                if self.stopping and self.step < self.total_steps:
                    self.stop()
        except BaseException:  # otherwise the handlers stay, to protect the final save
            self.restore_handlers()
            raise
        finally:
            self.bar.close()

    def restore_handlers(self) -> None:
        for number, handler in self.handlers.items():
            signal.signal(number, handler)

    def request_stop(self, number: int, frame: Any) -> None:
        if self.signal == number == signal.SIGINT:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        self.signal = number

    def stop(self) -> None:
        if self.saved_step < self.step:
            self.save_checkpoint()
        self.bar.close()
        say(
            f"stopped after step {self.step}. To go "
            f"on:\n{shlex.join(settings.resume_command(self.args))}"
        )
        self.close()
        raise SystemExit(128 + self.stopping)

    def micro_batches(self, examples: list[Example], include_prompt: bool = False) -> Iterator[Any]:
        """This rank's share of the examples, as batches. Only the last one's backward reduces."""
        parts = distributed.split(examples, self.args.micro_batch_tokens, self.model.packed)
        for part in parts:
            with (
                nullcontext()
                if part is parts[-1]
                else getattr(self.wrapped, "no_sync", nullcontext)()
            ):
                yield self.model.collate(part, include_prompt)

    @torch.no_grad()
    def per_token(
        self, examples: list[Example], compute: Callable[[Batch], list[Tensor]]
    ) -> Tensor:
        """From K tensors [N] for each batch to [K, N] for all the examples, on every rank."""
        index, own = {example: i for i, example in enumerate(examples)}, {}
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
        self.stopping = max(gather(self.signal))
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
        def write() -> None:
            if not (self.args.shard_optimizer or is_main_rank()):
                return
            with self.folder.writing() as aside:
                save_file(self.optimizer.state(), aside / f"optimizer-{rank()}.safetensors")
                if self.logger:
                    self.logger.sync()
                    save_model(self.model, self.data.tokenizer, self.card(), self.args, aside)

        state = settings.identity(self.args, self.data) | {
            "format": FORMAT,
            "step": self.step,
            "skipped": self.optimizer.skipped,
            "bad_in_a_row": self.optimizer.bad_in_a_row,
            "kept": {name: vars(kept) for name, kept in self.keep.items()},
        }
        together(write)
        together(
            lambda: self.folder.publish_checkpoint(state, self.args.save_total_limit),
            main_only=True,
        )
        self.saved_step = self.step

    def card(self) -> dict[str, Any]:
        """For `sample.py` and PPO, which must use a model in the way that it was trained."""
        names = ("stop_sequences", "top_k") if isinstance(self.args, SamplingFlags) else ()
        return self.data.card | {"sampling": {name: getattr(self.args, name) for name in names}}

    def save_model(self) -> None:
        """Write the final model, show what changed, and end the run."""

        def write() -> None:
            with self.folder.writing() as aside:
                save_model(self.model, self.data.tokenizer, self.card(), self.args, aside)
            self.folder.publish_model()
            if self.args.merge_lora:  # the adapter stays until the merged model is whole
                with self.folder.writing() as aside:
                    save_merged(self.model, self.data.tokenizer, self.card(), self.args, aside)
                self.folder.publish_model()

        try:
            together(write, main_only=True)
        finally:
            self.restore_handlers()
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
