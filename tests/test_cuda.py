"""What only a GPU can show. `make gpu-check` runs these."""

import math

import pytest
import torch

from rlhf import logprobs
from tests import running
from tests.test_attention import compare_with_each_sequence_alone
from tests.test_logprobs import compare_under_autocast, compare_with_autograd

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU = torch.device("cuda", 0)


def test_triton_is_chosen():
    from rlhf import kernels

    assert logprobs.choose_tiling(GPU).forward is kernels.tile_forward


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("seed", range(12))
def test_kernels_match_autograd(seed, dtype):
    tiling = logprobs.choose_tiling(GPU)._replace(rows=500, columns=5000)
    compare_with_autograd(seed, tiling, dtype, GPU, size=150)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("seed", range(4))
def test_large_logits_survive_16_bits(seed, dtype):
    compare_under_autocast(seed, logprobs.fused_logprobs, dtype, "cuda")


def test_offsets_past_int32():
    from tests.test_kernels import check_offsets_past_int32

    check_offsets_past_int32(GPU)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_packed_attention(dtype):
    compare_with_each_sequence_alone(0, 90, dtype=dtype, device=GPU)


@pytest.mark.parametrize("script", running.SCRIPTS)
def test_a_step_agrees_with_the_cpu(train, saved, script):
    cpu, gpu = (train(script, model=saved("llama"), device=device) for device in ("cpu", "cuda"))
    assert running.steps(gpu)[0]["loss"] == pytest.approx(running.steps(cpu)[0]["loss"], abs=1e-3)
    low = train(script, model=saved("llama"), device="cuda", torch_dtype="bfloat16")
    assert all(math.isfinite(row["grad_norm"]) for row in running.steps(low))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("script", running.SCRIPTS)
def test_two_gpus_agree_with_one(train, script):
    one, two = (train(script, device="cuda", ranks=n, shard_optimizer=True) for n in (1, 2))
    losses = [[row["loss"] for row in running.steps(folder)] for folder in (one, two)]
    assert losses[1] == pytest.approx(losses[0], abs=1e-3)
