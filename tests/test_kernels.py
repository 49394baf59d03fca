"""The Triton kernels without a GPU: run in Triton's interpreter, and compiled for two GPUs."""

import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from packaging.version import Version

from rlhf import logprobs
from rlhf.fast import decoders
from rlhf.generate import Sampling, generate
from rlhf.logprobs import Tiling, Transform
from tests import tiny
from tests.running import ROOT
from tests.test_logprobs import compare_with_autograd
from tests.test_model import policy_from

triton = pytest.importorskip("triton")
from rlhf import kernels  # noqa: E402
from rlhf.fast import decode_kernel  # noqa: E402

BROKEN = Version(triton.__version__) < Version("3.7") and Version(np.__version__) >= Version("2.4")
interpreted = pytest.mark.skipif(
    torch.cuda.is_available() or BROKEN,
    reason="test_cuda.py runs them natively, or this interpreter cannot loop under this numpy",
)
TRITON = Tiling(3, 40, kernels.tile_forward, kernels.tile_backward)


@interpreted
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("seed", range(12))
def test_values_and_gradients_match_autograd(seed, dtype, monkeypatch):
    monkeypatch.setattr(kernels, "BLOCK", 16)  # several blocks to a row, the last one ragged
    compare_with_autograd(seed, TRITON, dtype)


def check_offsets_past_int32(device):
    # Only three rows of this memory are ever touched.
    tile = torch.empty(2**31 + 8, dtype=torch.bfloat16, device=device).as_strided(
        (3, 8), (2**30, 1)
    )
    small = tile.copy_(torch.randn(3, 8)).contiguous()
    targets, terms = torch.tensor([1, 9, 7], device=device), torch.rand(4, 3, device=device)
    got, want = torch.empty(2, 3, 3, device=device)
    for module, x, out in ((kernels, tile, got), (logprobs, small, want)):
        module.tile_forward(x, targets, Transform(), True, out)
        module.tile_backward(x, targets, Transform(), True, terms)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(tile, small)


@interpreted
def test_offsets_past_int32():
    check_offsets_past_int32("cpu")


@interpreted
def test_kernels_are_used_only_if_they_agree_with_pytorch(monkeypatch):
    cpu = torch.device("cpu")
    assert logprobs.checked_triton(Tiling(), cpu).forward is kernels.tile_forward
    monkeypatch.setattr(kernels, "tile_backward", lambda tile, *_: tile.zero_())
    with pytest.warns(UserWarning, match="Using PyTorch"):
        assert logprobs.checked_triton(Tiling(), cpu) == Tiling()


COMPILE = """
import itertools, triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from rlhf import kernels
from rlhf.fast import decode_kernel

variants = [("*bf16", True), ("*fp32", False)]
both = [kernels.forward_kernel, kernels.backward_kernel]
for kernel, arch, (pointer, on) in itertools.product(both, (80, 90), variants):
    types = [pointer, "*i64", "*fp32", "i32", "i32", "i32", "fp32", "fp32"] + ["constexpr"] * 3
    constants = {"SOFTCAP": on, "ENTROPY": on, "BLOCK": kernels.BLOCK}
    source = ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)), constants)
    compiled = triton.compile(source, target=GPUTarget("cuda", arch, 32), options={"num_warps": 8})
    assert compiled.asm["cubin"] and f"sm_{arch}" in compiled.asm["ptx"]
    print("compiled")
for arch in (80, 90):
    types = ["*bf16"] * 5 + ["*i64", "*bf16", "fp32", "i32", "i32"] + ["constexpr"] * 5
    constants = {"GROUP": 4, "D": 128, "GROUP_BLOCK": 16, "D_BLOCK": 128, "BLOCK": 64}
    kernel = decode_kernel.decode_kernel
    source = ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)), constants)
    assert triton.compile(source, target=GPUTarget("cuda", arch, 32)).asm["cubin"]
    print("compiled")
"""


def test_kernels_compile_for_sm_80_and_sm_90(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", COMPILE], env=environment, cwd=ROOT, capture_output=True, text=True
    )
    assert done.stdout.count("compiled") == 10, done.stderr


def compare_decode_attention(seed, dtype, device="cpu", longest=40):
    """Odd head sizes and groups, and rubbish in the cache beyond each sequence's length."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    size, kv_heads, group = rng.randint(1, 3), rng.randint(1, 2), rng.choice([1, 3, 17])
    d, capacity = rng.choice([8, 64, 80, 256]), longest + 1
    q, k, v = (torch.randn(size, n * kv_heads, d).to(device, dtype) for n in (group, 1, 1))
    before = torch.randn(2, size + 1, kv_heads, capacity, d).to(device, dtype)
    positions = [rng.choice([0, 32, longest, rng.randrange(longest)]) for _ in range(size)]
    cache, at = before.clone(), torch.tensor(positions, device=device)
    window = [0, 1, 9, 35][seed % 4]
    got = decode_kernel.decode_attention(q, k, v, *cache, at, 0.2, window)
    for i, p in enumerate(positions):
        before[0, i, :, p], before[1, i, :, p] = k[i], v[i]
        keys, values = (
            before[:, i, :, : p + 1][:, :, -window:].float().repeat_interleave(group, dim=1)
        )
        want = (q[i, :, None].float() @ keys.mT * 0.2).softmax(-1) @ values
        assert (got[i] - want[:, 0]).norm() < 1e-2 * want.norm()
    assert torch.equal(cache, before)


@interpreted
@pytest.mark.parametrize("seed", range(8))
def test_decode_attention(seed):
    compare_decode_attention(seed, torch.float16)  # the interpreter's bf16 products are wrong


@interpreted
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_graphed_decoder_and_its_kernel_draw_the_same_samples(saved, monkeypatch, dtype):
    """All of a GPU's path but the capture itself: fixed buffers, idle places, two batch sizes."""
    policy, sizes = policy_from(saved("llama", num_hidden_layers=1), dtype), set()
    prompts, seeds = [[5, 6, 7][: 1 + i % 3] for i in range(50)], [[i] for i in range(50)]
    inputs = (policy, tiny.tokenizer(), prompts, seeds, Sampling(4, list(range(100))))
    if dtype == "float16":  # another attention would round differently, and tip a close draw
        monkeypatch.setattr(decoders, "decode_kernel", lambda *_: decode_kernel.decode_attention)
    want = generate(*inputs)

    def kernel(q, *rest):
        sizes.add(len(q))
        return decode_kernel.decode_attention(q, *rest)

    monkeypatch.setattr("rlhf.fast.scheduler.choose_decoder", lambda *_: decoders.GraphedDecoder)
    monkeypatch.setattr("rlhf.fast.scheduler.STEPS_AHEAD", {"cpu": 2})
    monkeypatch.setattr(decoders, "capture", lambda step: step)
    monkeypatch.setattr(decoders, "decode_kernel", lambda *_: kernel)
    assert generate(*inputs, batch_size=48) == want and sizes == {32, 48}
