"""What goes into a checkpoint and into the final model.

The run's result is saved as transformers saves it. Each other thing that is kept has a file,
NAME-0.safetensors, and a sharded optimizer has one for each rank.
"""

import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rlhf.compat.old_runs import upgrade_kept
from rlhf.data import Data
from rlhf.ddp import gather, rank, world_size
from rlhf.flags.groups import SamplingFlags, TrainingFlags
from rlhf.flags.values import declared, is_public, recorded
from rlhf.heads import ILQLHeads
from rlhf.messages import UserError, notice
from rlhf.model import Backbone, Policy
from rlhf.pretrained.files import write_json
from rlhf.pretrained.fingerprints import fingerprint
from rlhf.pretrained.policies import refuse_unlearnable
from rlhf.pretrained.save import restore_weights, save_model, stop_at
from rlhf.pretrained.source import FORMAT, Source
from rlhf.pretrained.written import LOGS, add_written
from rlhf.run.logs.log import Log
from rlhf.run.optimizer import is_sharded, local_part, parameters_of
from rlhf.run.process.ranks import gather_results, on_main_rank
from rlhf.run.saving import record
from rlhf.run.saving.folder import Folder
from rlhf.run.saving.model_card import HubNames, model_card
from rlhf.run.saving.restore import cannot_restore, restore
from rlhf.run.saving.state import encode, state_of, write_state


class Saver:
    def __init__(self, args: TrainingFlags, data: Data) -> None:
        """Claim the output folder, and find the checkpoint to resume from, if any."""
        self.args, self.data = args, data
        stem = (record.script_of(args) or Path("run")).stem
        # The one setting that is made late: named any earlier, another run could take the folder.
        vars(args)["output_dir"] = args.output_dir or gather(str(Folder.new(stem)))[0]
        self.folder = Folder(Path(args.output_dir))
        self.progress = on_main_rank(lambda: record.find_start(self.folder, args, data))
        self.saved_at = time.monotonic()
        self.hub_names = HubNames.of(args)
        self.weights_from: Path | None = None  # see `restore_model`
        self.kept: dict[str, Any] = {}
        # Optimizer state is saved under these names, so that any number of ranks can load it.
        self.names: dict[Any, str] = {}

    def begin(self, model: Backbone) -> None:
        """Take on the model that will be the run's result."""
        args, data, self.model = self.args, self.data, model
        self.names |= {p: name for name, p in model.named_parameters()}
        marks = on_main_rank(lambda: record.check_models(self.progress.record, args, data))
        self.identity = record.identity(args, data) | marks
        self.origin = {}  # for an adapter, which is of use only on the weights that it trained on
        if model.loaded.adapter_config:
            source, mark = Source.of(args), marks["models"]["model_name_or_path"]
            if source.adapter:  # which that fingerprint includes
                mark = on_main_rank(lambda: fingerprint(source, with_adapter=False))
            self.origin = {"base_fingerprint": mark}
        self.weights_from = self.progress.checkpoint
        if self.progress.start == "finished" and (self.folder.has_adapter() or not self.origin):
            self.weights_from = self.folder.path  # an adapter that is merged cannot be read back
        if isinstance(model, Policy):  # the saved model must stop where its turn ends
            stop_at(model.net, data.end_ids)
            if data.total_steps and self.progress.start == "fresh":
                refuse_unlearnable(model, data.tokenizer, data.train_store.report.answer_ids)

    def open_logs(self, log: Log | None) -> None:
        """On rank 0, before any write. The first call puts this run in place of the earlier one."""
        if not log or self.progress.start == "finished":
            return
        if log.folder:
            self.restore_folder()
            return
        self.folder.clear_temporary()
        self.write_record(set_aside=self.progress.found_result and self.progress.start == "fresh")
        private = [name for name in declared(type(self.args)) if not is_public(name)]
        shown = {k: x for k, x in record.record(self.identity).items() if k not in private}
        log.open(self.folder.path, self.progress.first, self.args.report_to, shown)

    def write_record(self, set_aside: bool = False) -> None:
        with self.folder.writing() as temporary:
            write_json(temporary / "args.json", record.record(self.identity))
            if set_aside:
                self.folder.set_result_aside()
            add_written(self.folder.path, *LOGS)
            (temporary / "args.json").replace(self.folder.path / "args.json")

    def restore_folder(self) -> None:
        """If the folder or its files have been deleted during the run, start them again."""
        if not self.folder.is_claimed():
            self.folder.claim(may_hold_result=False)
        if not (self.folder.path / "args.json").exists():
            notice(f"{self.folder.path} has lost files during the run, so its logs may have gaps")
            self.write_record()

    def add(self, things: dict[str, Any]) -> None:
        """Refuse now what a checkpoint could not hold. If the run is resuming, restore the rest."""
        for name, thing in things.items():
            if name in self.kept:
                raise UserError(f"run.keep already has a {name}. Give this one another name.")
            if isinstance(thing, nn.Module):
                for path, p in thing.named_parameters(prefix=name):
                    self.names.setdefault(p, path)
            elif isinstance(thing, Tensor):
                self.names.setdefault(thing, name)
        for name, thing in things.items():
            if isinstance(thing, Optimizer) and set(parameters_of(thing)) - self.names.keys():
                raise UserError(
                    f"{name} trains weights that checkpoints would lack. "
                    "Give run.keep their model too."
                )
            encode(self.state(thing), name, {})
        self.kept |= things
        checkpoint, earlier = self.progress.checkpoint, self.progress.record
        if world_size() > 1 and (checkpoint or any(map(is_sharded, things.values()))):
            self.folder.check_is_shared()
        if checkpoint:
            others = {name: x for name, x in things.items() if x is not self.model}
            restore(others, checkpoint, earlier, self.names, self.model.device)
            upgrade_kept(others, earlier, recorded(self.args))

    def state(self, thing: Any) -> Any:
        if not isinstance(thing, Optimizer):
            return state_of(thing)
        local = local_part(thing)
        weights, states = parameters_of(local), local.state_dict()["state"]
        groups = [{k: x for k, x in g.items() if k != "params"} for g in thing.param_groups]
        state = {self.names[weights[index]]: x for index, x in states.items()}
        return {"type": type(local).__name__, "groups": groups, "state": state}

    def usage(self) -> dict[str, Any]:
        """For `sample.py` and PPO, which must use a model in the way that it was trained."""
        sampling = {}
        if isinstance(self.args, SamplingFlags):
            sampling = {
                name: getattr(self.args, name) for name in ("stop_sequences", "top_k", "top_p")
            }
            # Greedy evaluations say nothing about the model, and would rule out --best_of.
            sampling["temperature"] = self.args.temperature or 1.0
        usage = self.data.usage | {"sampling": sampling} | self.origin
        if isinstance(self.model.heads, ILQLHeads):
            usage["entropy_scaling"] = self.model.heads.entropy_scaling
            if betas := vars(self.args).get("decode_beta"):
                usage["sampling"]["decode_beta"] = betas[-1]  # the last is the one to use
        return usage

    def is_overdue(self) -> bool:
        """Whether `--save_minutes` have passed since the last checkpoint, by rank 0's clock."""
        limit = 60 * self.args.save_minutes
        return bool(limit) and gather(time.monotonic() - self.saved_at)[0] >= limit

    def checkpoint(self, step: int, limit: int | None, rolling: bool) -> None:
        """Only the newest `limit` checkpoints are left."""
        unsaved = []

        def write(name: str, thing: Any, folder: Path) -> None:
            if thing is self.model:
                save_model(thing, self.data.loaded_tokenizer, self.usage(), folder)
                return
            try:
                write_state(self.state(thing), name, folder / f"{name}-{rank()}.safetensors")
            except UserError as error:  # it now holds something that cannot be saved
                notice(f"saving without {name}: {error}")
                unsaved.append(name)

        def write_all() -> None:
            for name, thing in self.kept.items():
                if rank() == 0 or is_sharded(thing):
                    with self.folder.writing() as folder:
                        write(name, thing, folder)

        gather_results(write_all)
        state = self.identity | self.progress.to_store(step)
        state |= {"rolling": rolling, "format": FORMAT, "unsaved": unsaved}
        on_main_rank(lambda: self.folder.publish_checkpoint(state, limit))
        self.saved_at = time.monotonic()

    def restore_model(self) -> None:
        """This waits for the loop, so that a copy made before it is of the starting weights."""
        if folder := self.weights_from:
            self.weights_from = None
            try:
                restore_weights(self.model, self.args, folder)
            except (KeyError, ValueError, RuntimeError) as error:
                raise cannot_restore("the model", folder, error) from None

    def final_model(self, steps: int, complete: bool = True) -> None:
        """On rank 0. With `--merge_lora`, the adapter stays until the merged model is whole.

        A run that is not `complete` has failed after its last step, and has yet to be evaluated.
        """
        args = self.args
        progress = {"steps": steps, "planned_steps": self.data.total_steps, "complete": complete}
        usage = self.usage() | progress
        stages = [] if self.progress.start == "finished" else [False]  # whether each is merged
        for merges in [*stages, True] if args.merge_lora else stages:
            dtype = getattr(torch, args.save_dtype) if merges == args.merge_lora else None
            with self.folder.writing() as folder:
                save_model(self.model, self.data.loaded_tokenizer, usage, folder, dtype, merges)
            self.folder.publish_model()
        text = model_card(args, self.model, self.hub_names, self.folder)
        self.folder.publish_model_card(text)
