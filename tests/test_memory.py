import pytest
import torch

from rlhf import attention
from rlhf.batch import Example, Sequence
from rlhf.speed.memory import LARGE, recycled_like
from tests.test_model import policy_from


def test_memory_is_reused_only_when_nothing_views_it():
    like = torch.empty(LARGE // 4 + 3)
    view = recycled_like(like, torch.float32)[1:].detach()
    address = view.untyped_storage().data_ptr()
    other = recycled_like(like, torch.float32)
    assert other.data_ptr() != address
    del view
    assert recycled_like(like, torch.float32).data_ptr() == address


@pytest.mark.parametrize(
    "flags", [{}, {"use_peft": True}, {"use_peft": True, "load_in_4bit": True}]
)
def test_a_token_keeps_the_activations_that_the_manual_says(saved, monkeypatch, flags):
    if "load_in_4bit" in flags:
        pytest.importorskip("bitsandbytes")
    monkeypatch.setattr(
        attention, "DIRECT_TOKENS", 0
    )  # torch's kernel, which keeps what flash does

    def kept(layers, tokens):
        folder = saved("llama", hidden_size=128, intermediate_size=384, num_hidden_layers=layers)
        policy, storages = policy_from(folder, "bfloat16", **flags), {}

        def note(x):
            storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x

        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            graph = policy(policy.collate([Example([Sequence.join([1] * tokens, [2])])]))
        return sum(storages.values()) * graph.logp.requires_grad

    each = (kept(3, 20) - kept(3, 10) - kept(2, 20) + kept(2, 10)) / 10
    assert 0.85 < each / (18 * 128 + 8 * 384) < 1.1
