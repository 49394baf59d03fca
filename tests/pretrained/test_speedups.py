import copy

import pytest
import torch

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
