"""Batch sizes that suit a device's free memory. They change the speed, and not the results."""

import math
from typing import Any

import torch

from rlhf.model import Backbone, Policy

SHARE = 0.5  # of the free memory. The rest is for fragmentation, and for errors in the estimates.
CPU_SEQUENCES = 32
MOST_SEQUENCES, MOST_TOKENS = 1024, 16384  # more would keep a GPU no busier


def free_bytes(device: torch.device) -> float:
    if device.type != "cuda":
        return math.inf
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def cache_bytes(policy: Policy, tokens: int) -> int | None:
    """The size of a KV cache, or None if the config does not give one shape for all layers."""
    config = policy.net.config.get_text_config()
    try:
        heads, layers = config.num_attention_heads, config.num_hidden_layers
        head_dim = getattr(config, "head_dim", None) or policy.hidden_size // heads
        width = head_dim * (getattr(config, "num_key_value_heads", None) or heads)
    except (AttributeError, RuntimeError, TypeError):  # no attention, or layers that differ
        return None
    return 2 * layers * width * tokens * policy.dtype.itemsize


def sequences_that_fit(policy: Policy, length: int) -> int:
    """For sampling. Each needs its cache, and a few copies of its logits in fp32."""
    free, cache = free_bytes(policy.device), cache_bytes(policy, length)
    if free == math.inf or cache is None:
        return CPU_SEQUENCES
    return max(1, min(int(SHARE * free / (cache + 32 * policy.vocab_size)), MOST_SEQUENCES))


def token_bytes(model: Backbone, keeps_activations: bool) -> float:
    """What one token of a forward pass holds. docs/gpu.md has the formula."""
    config = model.net.config.get_text_config()
    hidden = model.net.get_input_embeddings().weight.shape[1]
    inner = getattr(config, "intermediate_size", None)
    layer = 18 * hidden + 8 * (inner if isinstance(inner, int) else 4 * hidden)
    layers = getattr(config, "num_hidden_layers", 32)
    activations = layers * layer if keeps_activations else layer + 4 * hidden * layers
    # Room for full logits too, which a script may ask for.
    logits = 12 * model.vocab_size if isinstance(model, Policy) else 0
    return activations * model.dtype.itemsize / 2 + logits


def tokens_that_fit(free: float, each: float) -> int:
    return int(max(256, min(SHARE * free / each, MOST_TOKENS)))


def set_training_budget(
    models: list[Backbone], checkpointing: bool, shards: int, is_resumed: bool = False
) -> None:
    """Before the first step, for models that all read the same micro-batches."""
    if (free := free_bytes(models[0].device)) == math.inf:
        return
    trained: list[Any] = [p for model in models for p in model.parameters() if p.requires_grad]
    # Still to come: the gradients, the rounded copies of the weights, and a new run's AdamW state.
    free -= sum(p.numel() for p in trained) * (4 + 2 + (0 if is_resumed else 8 / shards))
    each = sum(token_bytes(model, keeps_activations=not checkpointing) for model in models)
    for model in models:
        model.token_budget = tokens_that_fit(free, each)


def scoring_budget(model: Backbone) -> int:
    """The tokens in a forward pass of a frozen reward model."""
    if (free := free_bytes(model.device)) == math.inf:
        return model.token_budget
    return tokens_that_fit(free, token_bytes(model, keeps_activations=False))
