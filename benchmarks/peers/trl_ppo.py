"""PPO under TRL 0.9.6, the last release that has it. Runs in its own environment.

python trl_ppo.py OUR_FLAGS_AS_JSON OUTPUT_DIR [--no-dropout]
"""

import itertools
import json
import random
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from trl import AutoModelForCausalLMWithValueHead, PPOConfig, PPOTrainer

LOGGED = ["objective/kl", "objective/entropy", "ppo/loss/policy", "ppo/loss/value"]


def main(flags: dict[str, Any], output_dir: Path, dropout: bool = True) -> None:
    model, judge_name = flags["model_name_or_path"], flags["reward_model_name_or_path"]
    bf16, size, seed = flags["torch_dtype"] == "bfloat16", flags["batch_size"], flags["seed"]
    with open(flags["train_file"], encoding="utf-8") as file:
        prompts = [json.loads(line)["prompt"] for line in file]
    random.Random(seed).shuffle(prompts)
    stream = itertools.cycle(prompts)
    torch.manual_seed(seed)
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.pad_token = tokenizer.eos_token
    judge_tokenizer = AutoTokenizer.from_pretrained(judge_name)
    judge = AutoModelForSequenceClassification.from_pretrained(judge_name).eval()
    same = ("learning_rate", "batch_size", "mini_batch_size", "ppo_epochs", "seed")
    config = PPOConfig(
        **{name: flags[name] for name in same},
        max_grad_norm=1.0,
        accelerator_kwargs={"mixed_precision": "bf16" if bf16 else "no", "cpu": True},
    )
    policy = AutoModelForCausalLMWithValueHead.from_pretrained(model)
    optimizer = torch.optim.Adam(policy.parameters(), lr=config.learning_rate, fused=True)
    trainer = PPOTrainer(config, policy, None, tokenizer, optimizer=optimizer)
    sampling = {
        "do_sample": True,
        "top_k": 0,
        "top_p": 1.0,
        "max_new_tokens": flags["max_new_tokens"],
    }

    output_dir.mkdir(parents=True, exist_ok=True)
    with (output_dir / "metrics.jsonl").open("w", encoding="utf-8", buffering=1) as log:
        for step in range(flags["max_steps"]):
            start = time.perf_counter()
            texts = list(itertools.islice(stream, size))
            queries = [torch.tensor(tokenizer.encode(text)) for text in texts]
            if not dropout:  # TRL's step leaves the policy in train(), so it samples with dropout
                policy.eval()
            with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=bf16):
                answers = trainer.generate(
                    queries,
                    batch_size=size,
                    return_prompt=False,
                    pad_token_id=tokenizer.eos_token_id,
                    **sampling,
                )
                completions = tokenizer.batch_decode(answers, skip_special_tokens=True)
                whole = [a + b for a, b in zip(texts, completions, strict=True)]
                inputs = judge_tokenizer(whole, padding=True, return_tensors="pt")
                logits = judge(**inputs).logits.float()
            rewards = logits[:, 1] - logits[:, 0]
            stats = trainer.step(queries, answers, list(rewards))
            row = {name: float(stats[name]) for name in LOGGED}
            row |= {"step": step + 1, "step_time": time.perf_counter() - start}
            row |= {"env/reward_mean": rewards.mean().item()}
            row |= {"positive": rewards.sigmoid().mean().item()}
            log.write(json.dumps(row) + "\n")


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), Path(sys.argv[2]), "--no-dropout" not in sys.argv)
