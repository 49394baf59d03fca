"""GRPO under TRL, with peft's LoRA.

python -m benchmarks.peers.trl_grpo OUR_FLAGS_AS_JSON OUTPUT_DIR
"""

import json
import sys
from pathlib import Path
from typing import Any

from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

from benchmarks.peers.trl_offline import Recorder, settings
from rlhf.data.sources import load_function
from rlhf.run.reward_functions import call_reward_fn


def main(flags: dict[str, Any], output: str) -> None:
    model, dtype = flags["model_name_or_path"], flags["torch_dtype"]
    function = load_function(flags["reward_fn"], "--reward_fn")

    def reward(prompts: Any, completions: Any, **columns: Any) -> list[float]:
        texts = [turns[0]["content"] for turns in completions]
        return call_reward_fn(function, prompts, texts, columns)

    config = GRPOConfig(
        **settings(
            output, dtype, flags["batch_size"] * flags["group_size"], flags["learning_rate"]
        ),
        max_steps=flags["max_steps"],
        num_generations=flags["group_size"],
        max_completion_length=flags["max_new_tokens"],
        temperature=flags["temperature"],
        beta=0.0,
        model_init_kwargs={"dtype": dtype},  # frozen weights are in the compute type, as ours are
    )
    lora = LoraConfig(r=flags["lora_rank"], target_modules="all-linear", task_type="CAUSAL_LM")
    rows = Dataset.from_json(flags["train_file"])
    recorder = Recorder("completions/mean_length")
    options = {"train_dataset": rows, "peft_config": lora, "callbacks": [recorder]}
    GRPOTrainer(model, reward, args=config, **options).train()
    for row in recorder.rows:
        row["response_length"] = row["completions/mean_length"]
    recorder.save(Path(output))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2])
