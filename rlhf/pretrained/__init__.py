"""Models on disk and on the hub: finding, loading and saving them, and LoRA adapters' files."""

from rlhf.pretrained.policies import (
    add_heads,
    load_frozen,
    load_ilql_heads,
    load_policy,
    load_steering,
)
from rlhf.pretrained.reward_models import load_critic, load_reward_model, new_reward_model

__all__ = ["add_heads", "load_frozen", "load_ilql_heads", "load_policy", "load_steering"]
__all__ += ["load_critic", "load_reward_model", "new_reward_model"]
