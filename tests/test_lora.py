import pytest
import torch

from rlhf.lora import LoRA, add_lora, merge_lora
from tests import tiny


@pytest.mark.parametrize(
    "family, names",
    [
        ("gpt2", ["transformer.h.0.attn.c_attn", "transformer.h.0.attn.c_proj"]),
        ("llama", ["model.layers.0.self_attn.k_proj", "model.layers.1.self_attn.o_proj"]),
    ],
)
def test_an_adapter_starts_as_nothing_and_merges_exactly(family, names):
    net, ids = tiny.model(family), torch.arange(7)[None]
    base = net(ids).logits
    add_lora(net, names, rank=3, alpha=5, dropout=0.0)
    assert torch.equal(net(ids).logits, base)
    for name in names:
        torch.nn.init.normal_(net.get_submodule(name).lora_B.weight)
    adapted = net(ids).logits
    merge_lora(net)
    assert not torch.allclose(adapted, base) and not any(isinstance(m, LoRA) for m in net.modules())
    torch.testing.assert_close(net(ids).logits, adapted, atol=1e-5, rtol=1e-5)


def test_dropout_acts_only_in_passes_that_train():
    layer, x = LoRA(torch.nn.Linear(32, 4), rank=2, alpha=2, dropout=0.5), torch.ones(32)
    torch.nn.init.ones_(layer.lora_B.weight)
    assert not torch.equal(layer(x), layer(x))
    with torch.no_grad():
        assert torch.equal(layer(x), layer(x))
