"""SFT, ORPO or DPO under TRL, on given batches in a given order.

Its arguments: sft|orpo|dpo DTYPE MODEL BATCHES.jsonl BATCH_SIZE LEARNING_RATE OUTPUT_DIR
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer


class Recorder(TrainerCallback):
    def __init__(self, *names: str) -> None:
        self.names = names
        self.rows: list[dict[str, float]] = []
        self.start = time.perf_counter()

    def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        if "loss" in logs:
            seconds, self.start = time.perf_counter() - self.start, time.perf_counter()
            row = {"step": len(self.rows) + 1, "step_time": seconds}
            self.rows.append(row | {name: float(logs[name]) for name in self.names})

    def save(self, folder: Path) -> None:
        lines = "".join(json.dumps(row) + "\n" for row in self.rows)
        (folder / "metrics.jsonl").write_text(lines, encoding="utf-8")


def settings(output: str, dtype: str, size: int, rate: float) -> dict[str, Any]:
    return {
        "output_dir": output,
        "use_cpu": True,
        "bf16": dtype == "bfloat16",
        "activation_checkpointing": False,
        "optim": "adamw_torch_fused",
        "per_device_train_batch_size": size,
        "learning_rate": rate,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }


def as_tokens(sequence: dict[str, Any]) -> dict[str, list[int]]:
    pairs = zip(sequence["ids"], sequence["is_answer"], strict=True)
    return {"input_ids": sequence["ids"], "labels": [token if on else -100 for token, on in pairs]}


def as_text(pair: list[dict[str, Any]], tokenizer: Any) -> dict[str, str]:
    """TRL tokenizes pairs itself, and adds the end token."""
    start = pair[0]["is_answer"].index(True)
    chosen, rejected = (tokenizer.decode(s["ids"][start:], skip_special_tokens=True) for s in pair)
    return {
        "prompt": tokenizer.decode(pair[0]["ids"][:start]),
        "chosen": chosen,
        "rejected": rejected,
    }


def main(
    name: str, dtype: str, model: str, batches: str, size: str, rate: str, output: str
) -> None:
    with open(batches, encoding="utf-8") as file:
        examples = [json.loads(line)["sequences"] for line in file]
    # With a BOS, TRL's ORPO would add one that inference does not.
    tokenizer = AutoTokenizer.from_pretrained(model, bos_token=None)
    tokenizer.pad_token = tokenizer.eos_token
    options = settings(output, dtype, int(size), float(rate))
    options |= {"train_sampling_strategy": "sequential", "num_train_epochs": 1}
    if name == "sft":
        rows: list[Any] = [as_tokens(sequence) for [sequence] in examples]
        trainer, config = SFTTrainer, SFTConfig(padding_free=True, max_length=None, **options)
    else:
        rows = [as_text(pair, tokenizer) for pair in examples]
        trainer, make = (ORPOTrainer, ORPOConfig) if name == "orpo" else (DPOTrainer, DPOConfig)
        config = make(beta=0.25 if name == "orpo" else 0.1, max_length=2048, **options)
    nets = {"model": AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)}
    if name == "dpo":
        nets["ref_model"] = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    recorder = Recorder("loss", "grad_norm")
    data = {"train_dataset": Dataset.from_list(rows), "processing_class": tokenizer}
    trainer(**nets, **data, args=config, callbacks=[recorder]).train()
    recorder.save(Path(output))


if __name__ == "__main__":
    main(*sys.argv[1:])
