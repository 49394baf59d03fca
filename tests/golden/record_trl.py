"""Record two steps of each of TRL's trainers on a tiny model: python -m tests.golden.record_trl

All settings but the batch size and the learning rate are TRL's defaults, in fp32.
"""

import importlib.metadata
import json
import tempfile
from pathlib import Path

import torch
import transformers as hf

from tests import tiny

MODEL = Path(__file__).parents[1] / "fixtures/format-2/chat-model"
STEPS, RATE, GROUP, NEW_TOKENS = 2, 1e-3, 4, 6
PAIRS = [row | {"prompt": f"{row['prompt']}:"} for row in tiny.pairs(4)]
ROWS = {
    "sft": [{"prompt": row["prompt"], "completion": row["chosen"]} for row in PAIRS],
    "dpo": PAIRS,
    "orpo": PAIRS,
    "reward": PAIRS,
    # Of one length, as TRL pads on the left without shifting GPT-2's positions.
    "grpo": [{"prompt": f"{letter}:"} for letter in "abcd"],
}


def save_reward_model(folder):
    """With a head that is the same on both sides."""
    net = hf.AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=1)
    net.score.weight.data = torch.linspace(-1, 1, net.score.in_features)[None]
    tokenizer = hf.AutoTokenizer.from_pretrained(MODEL)
    net.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def record(name, folder):
    import datasets
    import trl
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    trainer, config = {
        "sft": (trl.SFTTrainer, trl.SFTConfig),
        "dpo": (trl.DPOTrainer, trl.DPOConfig),
        "orpo": (ORPOTrainer, ORPOConfig),
        "reward": (trl.RewardTrainer, trl.RewardConfig),
        "grpo": (trl.GRPOTrainer, trl.GRPOConfig),
    }[name]
    settings = {"use_cpu": True, "bf16": False, "logging_steps": 1, "save_strategy": "no"}
    settings |= {"max_steps": STEPS, "learning_rate": RATE, "per_device_train_batch_size": 4}
    model = save_reward_model(Path(folder, "start")) if name == "reward" else MODEL
    auto = hf.AutoModelForSequenceClassification if name == "reward" else hf.AutoModelForCausalLM
    # TRL's ORPO would add a BOS that inference does not. Only some trainers turn dropout off.
    tokenizer = hf.AutoTokenizer.from_pretrained(model, bos_token=None)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    net = auto.from_pretrained(model)
    trl.trainer.utils.disable_dropout_in_model(net)
    options, drawn = {"processing_class": tokenizer}, []

    def reward(prompts, completions, completion_ids, **_):
        drawn.append(list(zip(prompts, completion_ids, strict=True)))
        return tiny.reward(prompts, completions)

    if name == "grpo":
        settings |= {"num_generations": GROUP, "per_device_train_batch_size": 4 * GROUP}
        settings["max_completion_length"], options["reward_funcs"] = NEW_TOKENS, reward
    rows = datasets.Dataset.from_list(ROWS[name])
    running = trainer(net, args=config(folder, **settings), train_dataset=rows, **options)
    running.train()
    log = [row for row in running.state.log_history if "loss" in row]
    return {key: [row[key] for row in log] for key in ("loss", "grad_norm")} | {"drawn": drawn}


if __name__ == "__main__":
    results = {"source": f"trl {importlib.metadata.version('trl')}"}
    for name in ROWS:
        with tempfile.TemporaryDirectory() as folder:
            results[name] = record(name, folder)
    Path(__file__).with_name("trl_steps.json").write_text(json.dumps(results) + "\n", "utf-8")
