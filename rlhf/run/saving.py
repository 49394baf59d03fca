"""What goes into a checkpoint and into the final model, and how a checkpoint comes back."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file

from rlhf.data import Data
from rlhf.flags.groups import SamplingFlags, TrainingFlags
from rlhf.messages import is_main_rank
from rlhf.model import Trunk
from rlhf.pretrained.save import restore_weights, save_merged, save_model
from rlhf.pretrained.source import FORMAT, read_json
from rlhf.run import settings
from rlhf.run.distributed import rank, together
from rlhf.run.folder import STATE, Folder
from rlhf.run.optimizer import Optimizer


@dataclass
class Saver:
    args: TrainingFlags
    data: Data
    folder: Folder
    model: Trunk
    optimizer: Optimizer
    keep: dict[str, Any]  # objects whose attributes are part of the run's state

    def card(self) -> dict[str, Any]:
        """For `sample.py` and PPO, which must use a model in the way that it was trained."""
        names = ("stop_sequences", "top_k") if isinstance(self.args, SamplingFlags) else ()
        return self.data.card | {"sampling": {name: getattr(self.args, name) for name in names}}

    def checkpoint(self, step: int) -> None:
        def write() -> None:
            if not (self.args.shard_optimizer or is_main_rank()):
                return
            with self.folder.writing() as aside:
                save_file(self.optimizer.state(), aside / f"optimizer-{rank()}.safetensors")
                if is_main_rank():
                    save_model(self.model, self.data.tokenizer, self.card(), self.args, aside)

        state = settings.identity(self.args, self.data) | {
            "format": FORMAT,
            "step": step,
            "skipped": self.optimizer.skipped,
            "bad_in_a_row": self.optimizer.bad_in_a_row,
            "kept": {name: vars(kept) for name, kept in self.keep.items()},
        }
        limit = self.args.save_total_limit
        together(write)
        together(lambda: self.folder.publish_checkpoint(state, limit), main_only=True)

    def restore(self, checkpoint: Path) -> int:
        """Returns the step after which it was saved."""
        state = read_json(checkpoint / STATE)
        restore_weights(self.model, self.args, checkpoint)
        for path in checkpoint.glob("optimizer-*.safetensors"):
            with safe_open(path, "pt") as file:
                self.optimizer.load_state(file)
        self.optimizer.skipped = state["skipped"]
        self.optimizer.bad_in_a_row = state["bad_in_a_row"]
        for name, kept in self.keep.items():
            vars(kept).update(state["kept"][name])
        return state["step"]

    def final_model(self) -> None:
        """Rank 0's. Under `--merge_lora`, the adapter stays until the merged model is whole."""
        card = self.card() | {"steps": self.data.total_steps}
        for save in [save_model, save_merged] if self.args.merge_lora else [save_model]:
            with self.folder.writing() as aside:
                save(self.model, self.data.tokenizer, card, self.args, aside)
            self.folder.publish_model()
