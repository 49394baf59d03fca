"""The sentiment job under TRL 0.9.6, the last release with this PPO. Runs in its own environment.

python trl_ppo.py DTYPE PROMPTS.jsonl STEPS SEED OUTPUT_DIR [--no-dropout]
"""

import json
import random
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from trl import AutoModelForCausalLMWithValueHead, PPOConfig, PPOTrainer

POLICY = "distilbert/distilgpt2"
JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
LOGGED = ["objective/kl", "objective/entropy", "ppo/loss/policy", "ppo/loss/value"]


def main(
    dtype: str, prompts_file: Path, steps: int, seed: int, output_dir: Path, dropout: bool = True
) -> None:
    bf16 = dtype == "bfloat16"
    prompts = [json.loads(line)["prompt"] for line in prompts_file.open(encoding="utf-8")]
    random.Random(seed).shuffle(prompts)
    torch.manual_seed(seed)
    tokenizer = AutoTokenizer.from_pretrained(POLICY)
    tokenizer.pad_token = tokenizer.eos_token
    judge_tokenizer = AutoTokenizer.from_pretrained(JUDGE)
    judge = AutoModelForSequenceClassification.from_pretrained(JUDGE).eval()
    config = PPOConfig(
        learning_rate=5e-5,
        batch_size=32,
        mini_batch_size=16,
        max_grad_norm=1.0,
        seed=seed,
        accelerator_kwargs={"mixed_precision": "bf16" if bf16 else "no", "cpu": True},
    )
    policy = AutoModelForCausalLMWithValueHead.from_pretrained(POLICY)
    optimizer = torch.optim.Adam(policy.parameters(), lr=config.learning_rate, fused=True)
    trainer = PPOTrainer(config, policy, None, tokenizer, optimizer=optimizer)
    sampling = {"do_sample": True, "top_k": 0, "top_p": 1.0, "max_new_tokens": 24}

    output_dir.mkdir(parents=True, exist_ok=True)
    with (output_dir / "metrics.jsonl").open("w", encoding="utf-8", buffering=1) as log:
        for step in range(steps):
            start = time.perf_counter()
            texts = prompts[32 * step : 32 * (step + 1)]
            queries = [torch.tensor(tokenizer.encode(text)) for text in texts]
            if not dropout:  # TRL's step leaves the policy in train(), so it samples with dropout
                policy.eval()
            with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=bf16):
                answers = trainer.generate(
                    queries,
                    batch_size=32,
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
    dtype, prompts, steps, seed, output, *rest = sys.argv[1:]
    main(dtype, Path(prompts), int(steps), int(seed), Path(output), "--no-dropout" not in rest)
