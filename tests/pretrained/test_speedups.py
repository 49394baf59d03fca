import copy

import pytest
import torch

from rlhf.fast import cuda
from rlhf.fast.gpu_packing import has_flash
from rlhf.model import Reference
from tests.test_model import EXAMPLES, policy_from


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_copy_and_a_reference_keep_their_own_weights(saved, family):
    policy, stock = (policy_from(saved(family)) for _ in "12")
    twin, reference, batch = copy.deepcopy(policy), Reference(policy), policy.collate(EXAMPLES)
    for weight in policy.parameters():
        weight.data.mul_(2)
    want = stock(batch).logp
    torch.testing.assert_close((twin(batch).logp, reference(batch).logp), (want, want))
    assert not torch.allclose(policy(batch).logp, want)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_rms_norm_rounds_alike_with_and_without_gradients(saved, dtype):
    policy = policy_from(saved("llama"), dtype)
    batch = policy.collate(EXAMPLES)
    assert torch.equal(policy(batch).logp, torch.no_grad()(policy.forward)(batch).logp)


@pytest.mark.parametrize("capability", [(7, 5), (8, 0)])
def test_a_t4_does_without_the_decode_kernel(monkeypatch, capability):
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(cuda, "uses_triton", lambda _: True)
    assert (cuda.decode_kernel(torch.device("cuda"), torch.float16) is None) == (
        capability < (8, 0)
    )


def test_torch_can_be_asked_about_flash_attention():
    assert not has_flash(torch.device("cpu"), torch.bfloat16, 64)
