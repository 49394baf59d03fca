"""GRPO on the word problems under TRL 1.20, with peft's LoRA. Runs in its own environment.

python trl_grpo.py OUR_FLAGS_AS_JSON OUTPUT_DIR
"""

import json
import runpy
import sys
from pathlib import Path
from typing import Any

from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer
from trl_offline import Recorder, settings

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT))  # for the checker
TASK = runpy.run_path(str(ROOT / "recipes/arithmetic.py"))


def main(flags: dict[str, Any], output: str) -> None:
    model, dtype = flags["model_name_or_path"], flags["torch_dtype"]
    end = AutoTokenizer.from_pretrained(model).eos_token_id

    def reward(completions: Any, completion_ids: Any, result: list[int], **_: Any) -> list[float]:
        scores = TASK["correct"]([turns[0]["content"] for turns in completions], result)
        penalties = [flags["missing_eos_penalty"] * (ids[-1] != end) for ids in completion_ids]
        return [score - penalty for score, penalty in zip(scores, penalties, strict=True)]

    config = GRPOConfig(
        **settings(output, dtype, flags["mini_batch_size"], flags["learning_rate"]),
        max_steps=flags["max_steps"],
        num_generations=flags["group_size"],
        max_completion_length=flags["max_new_tokens"],
        temperature=flags["temperature"],
        beta=0.0,
        model_init_kwargs={"dtype": dtype},  # frozen weights are in the compute type, as ours are
    )
    lora = LoraConfig(r=flags["lora_rank"], target_modules="all-linear", task_type="CAUSAL_LM")
    rows = Dataset.from_list(TASK["small_train"]())
    recorder = Recorder("completions/mean_length")
    options = {"train_dataset": rows, "peft_config": lora, "callbacks": [recorder]}
    GRPOTrainer(model, reward, args=config, **options).train()
    for row in recorder.rows:
        row["response_length"] = row["completions/mean_length"]
    recorder.save(Path(output))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2])
