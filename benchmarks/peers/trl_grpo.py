"""GRPO under TRL 1.20. Runs in its own environment.

python trl_grpo.py OUR_FLAGS_AS_JSON OUTPUT_DIR
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer
from trl_offline import Recorder, settings


def main(flags: dict[str, Any], output: str) -> None:
    name, dtype = flags["reward_model_name_or_path"], flags["torch_dtype"]
    judge = AutoModelForSequenceClassification.from_pretrained(name)
    judge_tokenizer = AutoTokenizer.from_pretrained(name)

    @torch.no_grad()
    def reward(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
        texts = [a + b for a, b in zip(prompts, completions, strict=True)]
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == "bfloat16"):
            logits = judge(**judge_tokenizer(texts, padding=True, return_tensors="pt")).logits
        return (logits[:, 1] - logits[:, 0]).tolist()

    config = GRPOConfig(
        **settings(output, dtype, flags["mini_batch_size"], flags["learning_rate"]),
        max_steps=flags["max_steps"],
        num_generations=flags["group_size"],
        max_completion_length=flags["max_new_tokens"],
        beta=0.04,
        model_init_kwargs={"dtype": "float32"},
    )
    with open(flags["train_file"], encoding="utf-8") as file:
        rows = Dataset.from_list([json.loads(line) for line in file])
    recorder = Recorder("entropy", "completions/mean_length")
    model = flags["model_name_or_path"]
    GRPOTrainer(model, reward, args=config, train_dataset=rows, callbacks=[recorder]).train()
    for row in recorder.rows:  # ours is a sum over each answer
        row["objective/entropy"] = row["entropy"] * row["completions/mean_length"]
    recorder.save(Path(output))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2])
