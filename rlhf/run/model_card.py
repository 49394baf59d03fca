"""The README.md of a finished run, in the form that the Hugging Face Hub reads."""

import json
import os
import re
from pathlib import Path
from typing import Any

from rlhf.data import Data
from rlhf.flags.groups import RunFlags, SamplingFlags, TrainingFlags
from rlhf.flags.values import FROM_PYTHON, declared, recorded
from rlhf.heads import ILQLHeads
from rlhf.model import Backbone
from rlhf.pretrained.files import USAGE
from rlhf.pretrained.layout import has_tower
from rlhf.run.folder import Folder

ALWAYS_SHOWN = ("dataset_name", "train_file", "batch_size", "max_steps", "learning_rate")
# These suit only one machine, or are settled by those above.
NEVER_SHOWN = ("cache_dir", "device", "per_device_train_batch_size", "num_train_epochs")
SCRIPTS_FLAGS = """adap_kl_ctrl alpha awac_scale beta center cliprange cliprange_value cql_scale
    critic_learning_rate critic_name_or_path decode_beta dueling early_stopping freeze_model gamma
    group_size head_width init_kl_coef kl_horizon kl_target lam margin missing_eos_penalty
    nll_on_prompt nll_weight ppo_epochs ratio_threshold reward_baseline reward_column reward_input
    shared_q_head standardize_rewards steps_for_target_q_sync target_kl tau teacher_name_or_path
    two_qs vf_coef""".split()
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


def without_folders(value: Any, is_path: bool = False) -> Any:
    """A local path means nothing to a reader elsewhere, and may be private."""
    if isinstance(value, list):
        return [without_folders(x, is_path) for x in value]
    if isinstance(value, str) and (is_path or os.path.isabs(value) or os.path.exists(value)):
        return os.path.basename(os.path.abspath(value))
    return value


def code(text: str) -> str:
    """Inline code that nothing in the text can break out of, even in a table."""
    return "`" + re.sub(r"[`|\s]", " ", text) + "`"


def is_public(name: str, group: type) -> bool:
    """A flag that a user adds to a copy might be a key or a password."""
    return group.__module__ == TrainingFlags.__module__ or name in SCRIPTS_FLAGS


def settings(args: TrainingFlags, total_steps: int) -> list[str]:
    """A config file that repeats the run: a line for each flag that is not the script's default."""
    defaults, values, lines = type(args)(), recorded(args) | {"max_steps": total_steps}, []
    for name, (group, rules) in declared(type(args)).items():
        value = values[name]
        is_set = value != getattr(defaults, name) or name in (*args.given, *ALWAYS_SHOWN)
        is_local = name in NEVER_SHOWN or (group is RunFlags and name != "save_dtype")
        if name == "template_date":  # it is always filled in, and seldom matters
            is_set = name in args.given
        if value is None or not is_set or is_local or FROM_PYTHON in str(value):
            continue
        if not is_public(name, group):
            lines.append(f"# {name} is the script's own flag, and is not shown")
        else:
            if name != "stop_sequences":  # one may look like a path
                value = without_folders(value, rules.get("path", False))
            lines.append(f"{name} = {json.dumps(value, ensure_ascii=False)}")
    return lines


def evaluation(log: Path) -> list[str]:
    """The first and the last evaluation, as a table."""
    with log.open(encoding="utf-8") as file:
        rows = [row for row in map(json.loads, file) if any(k.startswith("eval/") for k in row)]
    if not rows:
        return []
    rows = rows[:1] + rows[1:][-1:]
    table = [["metric", *(f"step {row['step']}" for row in rows)], ["---"] * (len(rows) + 1)]
    for name in (name for name in rows[-1] if name != "step"):
        values = [row.get(name) for row in rows]
        table.append([code(name), *("" if x is None else f"{x:.4g}" for x in values)])
    return ["## Evaluation", "", *(f"| {' | '.join(cells)} |" for cells in table), ""]


def usage(net: Any, is_adapter: bool) -> list[str]:
    generates = net.can_generate()
    if generates and is_adapter and has_tower(net):
        size = len(net.get_input_embeddings().weight)
        resize = f"base.resize_token_embeddings({size})\n" if size != net.origin.vocabulary else ""
        return [WITH_TOWER.format(resize=resize)]
    language = "ImageTextToText" if has_tower(net) else "CausalLM"
    task = language if generates else "SequenceClassification"
    auto = f"AutoPeftModelFor{task}" if is_adapter else f"AutoModelFor{task}"
    labels = ", num_labels=1, ignore_mismatched_sizes=True" if is_adapter and not generates else ""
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


def model_card(args: TrainingFlags, data: Data, model: Backbone, base: str, folder: Folder) -> str:
    script = folder.read("args.json").get("run", {}).get("script")
    is_adapter = folder.has_adapter()
    generates = model.net.can_generate()
    method = re.fullmatch(r"train_(\w+)\.py", script or "", re.ASCII)
    header = {
        "base_model": hub_name(base),
        "datasets": [args.dataset_name] if hub_name(args.dataset_name) else None,
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-generation" if generates else "text-classification",
        "tags": ["plain-rlhf", *([method[1]] if method else []), *["lora"] * is_adapter],
    }
    steps = folder.read(USAGE)["steps"]
    early = f" (the script ended before step {data.total_steps})" * (steps < data.total_steps)
    kind = "language model" if generates else "reward model"
    start = code(base) if hub_name(base) else f"the local model {code(without_folders(base))}"
    lines = [
        *("---", *(f"{name}: {json.dumps(x)}" for name, x in header.items() if x), "---", ""),
        f"# {code(without_folders(args.output_dir))}",
        "",
        f"A {'LoRA adapter for a ' * is_adapter}{kind}, trained from {start} with plain-rlhf"
        + (f"'s {code(script)}." if script else "."),
        "",
        "## Training",
        "",
        f"{steps} steps{early}, drawn from {len(data.train)} examples, with these settings:",
        "",
        *("```toml", *settings(args, data.total_steps), "```", ""),
        *evaluation(folder.path / "metrics.jsonl"),
        *("## Use", "", *usage(model.net, is_adapter)),
    ]
    if is_adapter and not hub_name(base):
        lines += ["The adapter needs that local model, whose path is in `adapter_config.json`.", ""]
    if is_adapter and generates and model.net.adapter_config.get("modules_to_save"):
        lines.append(MERGE)
    if isinstance(model.heads, ILQLHeads):
        beta = (getattr(args, "decode_beta", None) or [1.0])[-1]
        sampling = args if isinstance(args, SamplingFlags) else SamplingFlags()
        lines.append(STEERING.format(args=sampling, beta=beta))
    return "\n".join(lines) + "\n"
