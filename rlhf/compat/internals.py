"""Every use of a private API of transformers. tests/test_internals.py fails if one changes.

None has a default value, so a renamed attribute raises an error and is not silently missed.
"""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from torch import Tensor


def has_class_for(auto: Any, config: Any) -> bool:
    """Whether an auto class, such as AutoModelForCausalLM, can build a model of this config."""
    return type(config) in auto._model_mapping


def attention_of(config: Any) -> str:
    """The name of the attention function that a model uses, such as sdpa."""
    return config._attn_implementation


def fp32_patterns(net: Any) -> Collection[str]:
    """Regular expressions for the weights that must not be rounded to 16 bits."""
    return net._keep_in_fp32_modules_strict or ()


def unsaved_weights(net: Any) -> Collection[str]:
    return net._keys_to_ignore_on_save or ()


def tied_weights(net: Any) -> set[str]:
    """The names on both sides of every tie."""
    return {*net.all_tied_weights_keys, *net.all_tied_weights_keys.values()}


def mark_as_edited(generation_config: Any) -> None:
    """Otherwise transformers may derive it from the model's config again."""
    generation_config._from_model_config = False


def as_stored(net: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Undo the renaming, fusing and splitting that loading has done."""
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(net, tensors)


def read_pickled_weights(path: Path) -> dict[str, Tensor]:
    from transformers.modeling_utils import load_state_dict

    return load_state_dict(str(path))
