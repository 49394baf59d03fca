"""The README.md of a finished run, in the form that the Hugging Face Hub reads."""

import json
import os
import re
from dataclasses import dataclass

from rlhf.flags.groups import SamplingFlags, TrainingFlags
from rlhf.heads import ILQLHeads
from rlhf.model import Backbone
from rlhf.pretrained.files import USAGE
from rlhf.pretrained.layout import has_tower
from rlhf.pretrained.loaded import LoadedModel
from rlhf.pretrained.source import Source
from rlhf.run.saving.folder import Folder

WITH_TOWER = """```python
from peft import PeftConfig, PeftModel
from transformers import AutoModelForImageTextToText, AutoTokenizer

path = "."  # this folder, or its name on the hub
config = PeftConfig.from_pretrained(path)
base = AutoModelForImageTextToText.from_pretrained(
    config.base_model_name_or_path, revision=config.revision
)
{resize}model = PeftModel.from_pretrained(base, path)
tokenizer = AutoTokenizer.from_pretrained(path)
```
"""
MERGE = """llama.cpp and vLLM refuse an adapter that also trains whole modules, as this does.
With plain-rlhf installed, merge it first:

```bash
python -m rlhf.merge --model_name_or_path . --output_dir ../merged
```
"""
STEERING = """That model is not steered. With plain-rlhf installed, this applies its Q heads:

```python
from rlhf.pretrained import load_steering

steering = load_steering(model, path, beta={beta:g})
inputs = tokenizer("Your prompt", return_tensors="pt")
options = dict(do_sample=True, top_k={args.top_k}, max_new_tokens={args.max_new_tokens})
print(tokenizer.decode(model.generate(**inputs, logits_processor=[steering], **options)[0]))
```
"""


def hub_name(name: str | None) -> str | None:
    """The name, if it is that of a repository on the hub and not of a local folder."""
    valid = name and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name, re.ASCII)
    return name if valid and not os.path.exists(name or "") else None


@dataclass
class HubNames:
    """Found as the run begins: later, a folder that has been moved would pass for a hub name."""

    base_model: str | None
    dataset: str | None

    @staticmethod
    def of(args: TrainingFlags) -> "HubNames":
        return HubNames(hub_name(Source.of(args).base), hub_name(args.dataset_name))


def code(text: str) -> str:
    """Inline code that nothing in the text can break out of, even in a table."""
    return "`" + re.sub(r"[`|\s]", " ", text) + "`"


def usage(loaded: LoadedModel, is_adapter: bool) -> list[str]:
    net, generates = loaded.net, loaded.net.can_generate()
    if generates and is_adapter and has_tower(loaded):
        size = len(net.get_input_embeddings().weight)
        resize = f"base.resize_token_embeddings({size})\n" if size != loaded.vocabulary else ""
        return [WITH_TOWER.format(resize=resize)]
    language = "ImageTextToText" if has_tower(loaded) else "CausalLM"
    task = language if generates else "SequenceClassification"
    auto = f"AutoPeftModelFor{task}" if is_adapter else f"AutoModelFor{task}"
    one_output = ", num_labels=1, problem_type=None, ignore_mismatched_sizes=True"
    labels = one_output if is_adapter and not generates else ""
    return [
        "```python",
        f"from {'peft' if is_adapter else 'transformers'} import {auto}",
        "from transformers import AutoTokenizer",
        "",
        'path = "."  # this folder, or its name on the hub',
        f"model = {auto}.from_pretrained(path{labels})",
        "tokenizer = AutoTokenizer.from_pretrained(path)",
        "```",
        "",
    ]


def model_card(args: TrainingFlags, model: Backbone, names: HubNames, folder: Folder) -> str:
    """It holds no setting, metric or local path, as those may be private."""
    script = folder.read("args.json").get("run", {}).get("script")
    is_adapter = folder.has_adapter()
    generates = model.net.can_generate()
    method = re.fullmatch(r"train_(\w+)\.py", script or "", re.ASCII)
    header = {
        "base_model": names.base_model,
        "datasets": [names.dataset] if names.dataset else None,
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-generation" if generates else "text-classification",
        "tags": ["plain-rlhf", *([method[1]] if method else []), *["lora"] * is_adapter],
    }
    kind = "language model" if generates else "reward model"
    start = code(names.base_model) if names.base_model else "a local model"
    lines = [
        *("---", *(f"{name}: {json.dumps(x)}" for name, x in header.items() if x), "---", ""),
        f"# {code(os.path.basename(os.path.abspath(args.output_dir)))}",
        "",
        f"A {'LoRA adapter for a ' * is_adapter}{kind}, trained from {start} with plain-rlhf"
        + (f"'s {code(script)}." if script else "."),
        "",
        *("## Use", "", *usage(model.loaded, is_adapter)),
    ]
    if is_adapter and not names.base_model:
        lines += ["The adapter needs that local model, whose path is in `adapter_config.json`.", ""]
    if is_adapter and generates and model.loaded.adapter_config.get("modules_to_save"):
        lines.append(MERGE)
    if isinstance(model.heads, ILQLHeads):
        beta = folder.read(USAGE)["sampling"].get("decode_beta", 1.0)
        sampling = args if isinstance(args, SamplingFlags) else SamplingFlags()
        lines.append(STEERING.format(args=sampling, beta=beta))
    return "\n".join(lines) + "\n"
