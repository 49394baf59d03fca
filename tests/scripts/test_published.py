"""The four published recipes state their programs' values, and leave none to a default."""

import tomllib

import pytest

from rlhf.flags import parse
from tests import running

ADAMW = {"warmup_steps": 0, "adam_beta1": 0.9}
TRLX = ADAMW | {"adam_beta2": 0.95, "weight_decay": 1e-6, "lr_scheduler_type": "constant"}
TRLX |= {"model_name_or_path": "EleutherAI/gpt-j-6B", "max_length": 1024}
SFT = TRLX | {"dataset_name": "tatsu-lab/alpaca", "template_name": "alpaca"}
SFT |= {"per_device_train_batch_size": 4, "max_steps": 2400, "learning_rate": 2e-5}
SFT |= {"eval_steps": 100, "max_new_tokens": 256}
ILQL = TRLX | {"dataset_name": "Dahoas/full-hh-rlhf", "template_name": "none"}
ILQL |= {"per_device_train_batch_size": 2, "max_steps": 20_000, "learning_rate": 1e-6}
ILQL |= {"tau": 0.6, "gamma": 0.99, "cql_scale": 0.1, "awac_scale": 1, "alpha": 1e-4, "beta": 0}
ILQL |= {"steps_for_target_q_sync": 1, "two_qs": True, "save_steps": 10_000, "eval_steps": 1000}
ILQL |= {"max_new_tokens": 128, "top_k": 20, "decode_beta": [1, 4], "num_eval_prompts": 280}
ILQL |= {"lam": 0, "shared_q_head": False, "head_width": 0, "freeze_model": False}
PPO = ADAMW | {"adam_beta2": 0.999, "weight_decay": 0, "lr_scheduler_type": "constant"}
PPO |= {"template_name": "vicuna", "max_prompt_length": 256, "max_new_tokens": 256}
PPO |= {"per_device_train_batch_size": 8, "max_steps": 200, "learning_rate": 1.5e-5}
PPO |= {"init_kl_coef": 0.2, "adap_kl_ctrl": True, "early_stopping": False, "target_kl": 0.1}
PPO |= {"reward_baseline": 0, "use_peft": True, "lora_rank": 8, "lora_alpha": 32}
PPO |= {"validation_split_percentage": 1, "save_steps": 50, "group_size": 1, "temperature": 1}
PPO |= {"ppo_epochs": 4, "gamma": 1, "lam": 0.95, "cliprange": 0.2, "cliprange_value": 0.2}
PPO |= {"vf_coef": 0.1, "kl_target": 6, "kl_horizon": 10_000}
PPO |= {"max_step_kl": 0, "missing_eos_penalty": 0, "standardize_rewards": False}
ORPO = ADAMW | {"adam_beta2": 0.999, "weight_decay": 0, "lr_scheduler_type": "cosine"}
ORPO |= {"model_name_or_path": "microsoft/phi-2", "template_name": "zephyr"}
ORPO |= {"dataset_name": "argilla/ultrafeedback-binarized-preferences-cleaned"}
ORPO |= {"max_length": 2048, "max_prompt_length": 1024, "per_device_train_batch_size": 4}
ORPO |= {"num_train_epochs": 5, "learning_rate": 1.41e-5, "beta": 0.25}
ORPO |= {"torch_dtype": "bfloat16", "gradient_checkpointing": True}


def ilql_at(model, **changes):
    names = {"model_name_or_path": f"EleutherAI/{model}"}
    return ILQL | names | {"tokenizer_name_or_path": "EleutherAI/gpt-neox-20b"} | changes


PUBLISHED = {
    "sft_alpaca": SFT,
    "ilql_hh": ILQL,
    "ppo_sharegpt": PPO,
    "orpo_ultrafeedback": ORPO,
    "ilql_hh_160m": ilql_at("pythia-160m-deduped", per_device_train_batch_size=8),
    "ilql_hh_1.4b": ilql_at("pythia-1.4b-deduped", per_device_train_batch_size=4),
    "ilql_hh_6.9b": ilql_at("pythia-6.9b-deduped"),
    "ilql_hh_20b": ilql_at(
        "gpt-neox-20b", per_device_train_batch_size=None, batch_size=4, max_steps=3000
    ),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_recipe_states_the_published_values(name):
    stated = tomllib.loads((running.ROOT / f"recipes/{name}.toml").read_text(encoding="utf-8"))
    assert {flag: stated.get(flag) for flag in PUBLISHED[name]} == PUBLISHED[name]


@pytest.mark.parametrize("ranks", [1, 2, 8])
def test_ppo_updates_on_one_rollout_for_each_rank(monkeypatch, ranks):
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    args = parse(running.module_of("ppo").Args, ["--config", "ppo_sharegpt"])
    assert (args.rollouts_per_step, args.rollouts_per_update) == (8 * ranks, ranks)
