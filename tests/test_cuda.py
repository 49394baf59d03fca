"""What only a GPU can show. Without one they are skipped."""

import itertools
import math
from contextlib import contextmanager

import pytest
import torch

from benchmarks import common
from rlhf import logprobs
from rlhf.fast.decoders import GraphedDecoder, PaddedDecoder, choose_decoder
from rlhf.fast.gpu_packing import DevicePacking
from rlhf.generate import Sampling, generate
from tests import launches, running, tiny
from tests.test_attention import compare_with_each_sequence_alone
from tests.test_generate import TOKENIZER
from tests.test_logprobs import compare_under_autocast, compare_with_autograd
from tests.test_model import PADDED, policy_from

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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_packed_attention(dtype):
    compare_with_each_sequence_alone(0, 90, DevicePacking.attend, dtype, GPU)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("seed", range(8))
def test_decode_attention(seed, dtype):
    from tests.test_kernels import compare_decode_attention

    compare_decode_attention(seed, dtype, GPU, longest=700)


@pytest.mark.parametrize("family", [name for name in tiny.FAMILIES if name != "bert"])
def test_samples_equal_the_cpus(saved, family):
    """With places reused, samples of many lengths, and graphs of two sizes."""
    prompts = [list(range(5, 6 + i % 9)) for i in range(150)]
    seeds, sampling = [[i] for i in range(150)], Sampling(20, list(range(30)), stop_sequences=["e"])
    cpu, gpu = (policy_from(saved(family), device=device) for device in ("cpu", "cuda"))
    want, got = (
        generate(p, TOKENIZER, prompts, seeds, sampling, batch_size=80) for p in (cpu, gpu)
    )
    assert got == want
    assert choose_decoder(gpu, 30) is (PaddedDecoder if family in PADDED else GraphedDecoder)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("family", [name for name in tiny.FAMILIES if name != "bert"])
def test_the_probes_reach_the_same_verdicts_in_16_bits(saved, family, dtype):
    policy = policy_from(saved(family), dtype, device="cuda")
    generate(policy, TOKENIZER, [[5]], [[0]], Sampling(3, []))
    assert policy.transform is not None and policy.packed == (family not in PADDED)
    assert policy.decoders == {PaddedDecoder if family in PADDED else GraphedDecoder: True}


def test_a_step_that_waits_for_the_device_runs_without_a_graph(saved, capsys):
    policy = policy_from(saved("llama"), device="cuda")
    inputs = (TOKENIZER, [[5, 6]], [[0]], Sampling(9, []))
    want, policy.decoders = generate(policy, *inputs), {}
    policy.net.model.norm.register_forward_hook(lambda _, x, y: y * bool(y.any()))
    assert generate(policy, *inputs) == want
    assert "without CUDA graphs" in capsys.readouterr().err


def test_sampling_again_and_again_holds_no_more_memory(saved):
    policy, held = policy_from(saved("llama"), "bfloat16", device="cuda"), []
    for _ in range(12):
        generate(policy, TOKENIZER, [[5]] * 70, [[0]] * 70, Sampling(9, []))
        held.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert all(last <= early for last, early in zip(held[-1], held[3], strict=True))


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


def test_an_fp32_base_needs_only_its_rounded_size_to_load(saved):
    folder = saved("llama", hidden_size=1024, intermediate_size=4096, num_hidden_layers=8)
    policy_from(saved("llama"), "bfloat16", device="cuda")  # cuBLAS takes its workspace
    peak = common.PeakMemory()
    policy = policy_from(folder, "bfloat16", device="cuda", use_peft=True)
    assert peak.bytes() < 2.4 * sum(p.numel() for p in policy.parameters())


@pytest.mark.parametrize("flags", [{}, {"compile": True}, {"torch_dtype": "float32"}])
@pytest.mark.parametrize("script", running.SCRIPTS)
def test_micro_batches_never_wait(train, saved, script, flags):
    turns = itertools.count()

    @contextmanager
    def forbid_waits():  # but not at first, when kernels are built and tried
        torch.cuda.set_sync_debug_mode("error" if next(turns) else "default")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    flags = {"torch_dtype": "bfloat16", "validation_split_percentage": 0} | flags
    with launches.around_micro_batches(script, forbid_waits):
        train(script, model=saved("llama"), device="cuda", **flags)
    assert next(turns) >= 3
