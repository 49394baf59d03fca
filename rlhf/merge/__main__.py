"""Merge an adapter into its base model, on the CPU, and save the whole model in a new folder."""

import shutil
import uuid
from copy import copy
from dataclasses import dataclass
from pathlib import Path

import torch

from rlhf.flags import flag
from rlhf.flags.groups import ModelFlags
from rlhf.flags.values import complete
from rlhf.messages import UserError, say
from rlhf.model import Backbone
from rlhf.pretrained.files import HEADS, read_json
from rlhf.pretrained.load import load_net, refuse_unmergeable
from rlhf.pretrained.save import save_model, stop_as_adapter_does
from rlhf.pretrained.source import Source
from rlhf.run import launch
from rlhf.run.saving.folder import disk_errors


@dataclass
class Args(ModelFlags):
    """merging"""

    output_dir: str = flag("", "a new folder")
    save_dtype: str = flag("float32", "of what changes", choices=["float32", "bfloat16", "float16"])


def main(args: Args) -> Path:
    complete(args := copy(args))
    source, output = Source.of(args), Path(args.output_dir)
    if not args.output_dir or output.exists():
        raise UserError("give a folder that does not exist yet as --output_dir.")
    if not source.adapter:
        raise UserError(f"{source.name} is a whole model already. Give an adapter.")
    tokenizer = source.load_tokenizer(args.tokenizer_name_or_path)
    is_classifier = read_json(source.folder() / "adapter_config.json").get("task_type") == "SEQ_CLS"
    loaded, _ = load_net(args, source, tokenizer.tokenizer, is_classifier)
    refuse_unmergeable(loaded)
    if is_classifier:
        loaded.net.config.get_text_config().pad_token_id = tokenizer.tokenizer.pad_token_id
    else:
        stop_as_adapter_does(loaded.net, source)
    model = Backbone(loaded.net, torch.float32)
    model.loaded = loaded

    dtype = getattr(torch, args.save_dtype)
    usage = source.usage() | {"sampling": source.sampling()}
    partial = output.with_name(f".{output.name}-{uuid.uuid4().hex[:8]}.partial")
    try:
        with disk_errors(output, partial, "Make room, then run the same command again."):
            partial.mkdir(parents=True)
            save_model(model, tokenizer, usage, partial, dtype, merge=True)
            if heads := source.file(HEADS):
                shutil.copyfile(heads, partial / HEADS)
            partial.rename(output)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    say(f"saved to {output}")
    return output


if __name__ == "__main__":
    launch(main, Args)
