"""The split over ranks and micro-batches never changes the result."""

import itertools
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from rlhf import UserError, ddp
from rlhf.attention import MIN_SHARED
from rlhf.batch import Example, Sequence, collate
from rlhf.ddp import gather
from rlhf.fast.balancing import balanced_split as split
from rlhf.run import Run
from rlhf.run.optimizer import local_part
from rlhf.run.process import ranks as group
from tests import running, tiny


def assert_same_run(folder, other):
    rows, others = running.timeless(folder), running.timeless(other)
    for row, want in zip(rows, others, strict=True):
        assert row == pytest.approx(want, rel=1e-4, abs=1e-4)
        for name in {"loss", "grad_norm"} & row.keys():
            assert abs(row[name] - want[name]) <= 1e-4 * max(1, abs(want[name]))
    assert running.read_log(folder, "samples") == running.read_log(other, "samples")
    logs = running.rollouts(folder), running.rollouts(other)
    for row, want in zip(*logs, strict=True) if any(logs) else ():
        assert (
            row["tokens"] == want["tokens"] and row["per_token"].keys() == want["per_token"].keys()
        )
        for name, values in row["per_token"].items():
            assert values == pytest.approx(want["per_token"][name], abs=1e-3)


def check_ranks_at_the_end():
    """Every rank must hold the same weights, heads and targets, and must reduce once an update."""
    save, wrap, reductions = Run.save_model, DistributedDataParallel.__init__, []

    def counted(_, bucket):
        reductions.append(bucket.is_last())
        return allreduce_hook(None, bucket)

    def wrap_and_count(ddp, *args, **options):
        wrap(ddp, *args, **options)
        ddp.register_comm_hook(None, counted)
        grads = [p.grad for p in ddp.parameters() if p.grad is not None]
        assert grads
        assert len({g.untyped_storage().data_ptr() for g in grads}) <= 2  # its buffers, no copies

    def save_model(run):
        everything = torch.cat([x.flatten() for x in run.model.state_dict().values()])
        assert all(torch.equal(everything, other) for other in gather(everything))
        states = local_part(run.saver.kept["optimizer"]).state.values()
        assert sum(reductions) == int(next(iter(states))["step"]) + len(stops)
        save(run)

    stops = []  # an update that is stopped has had its backward pass
    Run.count_stopped = lambda *args, count=Run.count_stopped: stops.append(count(*args))
    Run.save_model, DistributedDataParallel.__init__ = save_model, wrap_and_count


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("script", running.SCRIPTS)
def test_one_two_and_three_ranks_agree(train, script, lora):
    # 17 rows in steps of 5 leave a last step of 2, and so a rank with no rows.
    flags = {"max_steps": 10, "batch_size": 5, "use_peft": lora, "learning_rate": 3e-4}
    flags |= {"lr_scheduler_type": "cosine", "warmup_steps": 2, "eval_steps": 5}
    one, patch = train(script, **flags), check_ranks_at_the_end
    two = train(
        script, ranks=2, patch=patch, micro_batch_tokens=1, gradient_checkpointing=True, **flags
    )
    flags |= {} if script == "reward" else {"sampling_batch_size": 1}
    three = train(
        script, ranks=3, patch=patch, micro_batch_tokens=30, shard_optimizer=True, **flags
    )
    assert_same_run(two, one)
    assert_same_run(three, one)
    assert all(x.any() for name, x in running.weights(two).items() if "lora_B" in name)


@pytest.mark.parametrize(
    "script, family", [("orpo", "bloom"), ("reward", "bert"), ("sft", "gemma3")]
)
def test_padded_models_encoders_and_unused_weights(train, saved, script, family):
    flags = {"model": saved(family), "batch_size": 1, "max_eval_samples": 1}
    assert_same_run(train(script, ranks=2, **flags), train(script, **flags))


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("script", running.SCRIPTS)
def test_ranks_stay_in_step_in_bf16_with_sampling_between_steps(train, saved, script, lora):
    flags = {"model": saved("llama"), "torch_dtype": "bfloat16", "use_peft": lora, "eval_steps": 1}
    two = train(script, ranks=2, patch=check_ranks_at_the_end, **flags)
    first, want = running.steps(two)[0], running.steps(train(script, **flags))[0]
    assert first["grad_norm"] == pytest.approx(want["grad_norm"], rel=0.05)


def test_ranks_that_seed_their_heads_differently_start_from_rank_0s(train, tmp_path):
    reseed = "    torch.manual_seed(int(__import__('os').environ.get('RANK', 0)))\n"
    for name, line in (("ppo", "    add_heads("), ("ilql", "    heads = ")):
        script = running.edited(name, tmp_path, (line, reseed + line))
        assert_same_run(train(script, ranks=2, patch=check_ranks_at_the_end), train(script))


def check_threads_after_leaving():
    leave = group.leave

    def gloo_threads():
        names = [
            path.read_text(encoding="utf-8") for path in Path("/proc/self/task").glob("*/comm")
        ]
        return [name for name in names if "gloo" in name]

    def checked():
        assert gloo_threads()
        leave()
        assert not gloo_threads()

    group.leave = checked


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("script, sharded", [("sft", True), ("ppo", False)])
def test_no_thread_of_the_group_outlasts_the_run(train, script, sharded):
    train(script, ranks=2, patch=check_threads_after_leaving, shard_optimizer=sharded)


def test_ranks_stop_early_together_and_survive_empty_answers(train):
    letters = list("aeiou ")  # most answers end at once, so a rank's may all be empty
    flags = {
        "early_stopping": True,
        "target_kl": 1e-4,
        "ppo_epochs": 4,
        "stop_sequences": letters,
        "max_steps": 6,
    }
    one, full = train("ppo", **flags), train("ppo", **flags | {"early_stopping": False})
    assert_same_run(train("ppo", ranks=2, patch=check_ranks_at_the_end, **flags), one)
    assert running.steps(one)[-1]["loss"] != running.steps(full)[-1]["loss"]


@pytest.mark.parametrize("packed", [True, False])
def test_split_balances_tokens_and_keeps_to_the_budget(monkeypatch, packed):
    lengths = (30, 2, 9, 9, 4, 4, 1, 1)
    examples = [Example([Sequence.join([i] * n, [1])]) for i, n in enumerate(lengths)]
    monkeypatch.setenv("WORLD_SIZE", "2")
    shares = []
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        shares.append([[len(e.sequences[0].ids) for e in b] for b in split(examples, 16, packed)])
    assert [sum(map(sum, share)) for share in shares] == [35, 33]
    costs = [sum(b) if packed else len(b) * max(b) for share in shares for b in share if len(b) > 1]
    assert costs and max(costs) <= 16


@pytest.mark.parametrize("seed", range(20))
def test_split_keeps_every_example_once_and_a_prompts_answers_together(monkeypatch, seed):
    rng = random.Random(seed)
    ranks, n_prompts = rng.randint(1, 3), rng.randint(1, 8)
    prompts = [[i] * (MIN_SHARED + rng.randint(0, 8)) for i in range(n_prompts)]
    examples = [Example([Sequence.join(p, [9] * rng.randint(1, 9))]) for p in prompts * 3]
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    shares = []
    for rank in range(ranks):
        monkeypatch.setenv("RANK", str(rank))
        shares.append(sum(split(examples, 40, packed=True), []))
    assert all(shares) and sorted(map(id, sum(shares, []))) == sorted(map(id, examples))
    runs = [[k for k, _ in itertools.groupby(e.sequences[0].ids[0] for e in s)] for s in shares]
    assert all(len(run) == len(set(run)) for run in runs)
    assert n_prompts < 2 * ranks or sum(map(len, runs)) == n_prompts


@pytest.mark.parametrize("packed", [True, False])
def test_micro_batches_are_even(packed):
    examples = [Example([Sequence.join([i] * 9, [1])]) for i in range(18)]
    assert [len(part) for part in split(examples, 160, packed)] == [9, 9]


@pytest.mark.parametrize("length, n_parts", [(60, 1), (MIN_SHARED - 1, 2)])
def test_the_budget_counts_a_prompt_as_often_as_it_is_computed(length, n_parts):
    examples = [Example([Sequence.join([7] * length, [i] * 5)]) for i in range(8)]
    parts = split(examples, 140, packed=True)
    assert len(parts) == n_parts
    assert all(collate(p, torch.device("cpu"), packed=True).input_ids.numel() <= 140 for p in parts)


def behind(prompt, count, length):
    return [Example([Sequence.join([7] * prompt, [i] * length)]) for i in range(count)]


def test_the_budget_bounds_the_keys_that_attention_copies():
    cpu = torch.device("cpu")
    for part in split(behind(1500, 64, 35), 4096, packed=True):
        packing = collate(part, cpu, packed=True).packing
        assert packing.ends[-1] + sum(shared for shared, _ in packing.spans) / 16 <= 4096 + 16


def test_the_budget_bounds_the_scored_tokens_of_a_shared_prompt():
    parts = split(behind(300, 64, 5), 4096, packed=True, include_prompt=True)
    batches = [collate(p, torch.device("cpu"), packed=True, include_prompt=True) for p in parts]
    assert 2048 < max(len(batch.rows) for batch in batches) <= 4096


@pytest.mark.parametrize("prompt", [900, 1000, 1500])
def test_a_prompt_that_fills_the_budget_is_still_shared(prompt):
    examples = behind(prompt, 8, 16) + [Example([Sequence.join([8] * 200, [1])])]
    sizes = [len(part) for part in split(examples, 1024, packed=True)]
    assert len(sizes) <= 3 and sum(sizes) == 9
    assert len(split(examples, 1, packed=True)) == 9


def test_ranks_divide_the_answers_to_a_prompt_that_most_rows_have(monkeypatch):
    examples = [Example([Sequence.join([i] * 20, [9] * 50)]) for i in [0] * 20 + [1, 2, 3, 4]]
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert len(sum(split(examples, 4096, packed=True), [])) == 12


def torchrun(options, script, words):
    launcher = [sys.executable, "-m", "torch.distributed.run", *options.split()]
    return subprocess.Popen(
        [*launcher, f"train_{script}.py", *words],
        cwd=running.ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def test_two_launchers_on_loopback(train, argv, tmp_path):
    options = (
        f"--nnodes 2 --nproc_per_node 1 --master_addr 127.0.0.1 --master_port {running.free_port()}"
    )
    nodes = [
        torchrun(f"{options} --node_rank {n}", "sft", argv("sft", tmp_path / "out")) for n in (0, 1)
    ]
    main, other = (node.communicate(timeout=180)[0] for node in nodes)
    assert [node.returncode for node in nodes] == [0, 0], main + other
    assert "trainable parameters" in main and "trainable" not in other and "rows:" not in other
    warnings = [line for line in (main + other).splitlines() if "Warning" in line]
    assert all("find_unused_parameters" in line for line in warnings)  # docs/devices.md says why
    assert_same_run(tmp_path / "out", train("sft"))
    assert json.loads((tmp_path / "out/args.json").read_bytes())["run"]["ranks"] == 2


def crash_once(prompts, completions, **columns):
    """A reward function whose rank 1 dies in the first attempt, once there is a checkpoint."""
    first = os.environ.get("RANK") == "1" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    if first and os.path.exists(
        os.path.join(sys.argv[sys.argv.index("--output_dir") + 1], "checkpoint-1")
    ):
        raise RuntimeError("the reward server fell over")
    return tiny.reward(prompts, completions)


def test_an_error_on_one_rank_ends_all_and_torchrun_recovers(train, argv, tmp_path):
    flags = {"reward_fn": f"{__file__}:crash_once", "save_steps": 1, "resume": True}
    options = "--nproc_per_node 2 --max-restarts 1"
    options += f" --master_addr 127.0.0.1 --master_port {running.free_port()}"
    launcher = torchrun(options, "ppo", argv("ppo", tmp_path / "out", **flags))
    output = launcher.communicate(timeout=180)[0]
    assert launcher.returncode == 0 and "the reward server fell over" in output, output
    assert "resuming from" in output
    running.assert_identical(tmp_path / "out", train("ppo", ranks=2))


def test_two_machines_meet_again_though_only_one_has_counted_a_restart(tmp_path):
    """The second's worker is healthy when the first's dies, so its launcher counts no failure."""
    worker = tmp_path / "worker.py"
    worker.write_text(
        f"""
import os, pathlib, time, torch
from rlhf.ddp import gather, rank
from rlhf.run.process import ranks
ranks.join(torch.device("cpu"))
counts = gather(os.environ["TORCHELASTIC_RESTART_COUNT"])
if not (mark := pathlib.Path({str(tmp_path)!r}, str(rank()))).exists():
    mark.touch()
    gather(None)
    time.sleep(600) if rank() else os._exit(1)
print("met again with counts", sorted(counts))
torch.distributed.destroy_process_group()  # as `launch` does, or gloo may abort at exit
""",
        encoding="utf-8",
    )
    command = "-m torch.distributed.run --nnodes 2 --max-restarts 1 --rdzv-backend c10d".split()
    command += ["--rdzv-endpoint", f"127.0.0.1:{running.free_port()}", "--local-addr", "127.0.0.1"]
    options = {"env": os.environ | {"PYTHONPATH": str(running.ROOT)}, "stdout": subprocess.PIPE}
    launchers = [subprocess.Popen([sys.executable, *command, worker], **options) for _ in range(2)]
    try:
        said = [launcher.communicate(timeout=240)[0] for launcher in launchers]
    finally:
        for launcher in launchers:
            launcher.terminate()
    assert all(b"met again with counts ['0', '1']" in text for text in said)


def test_a_failed_collective_keeps_its_cause(monkeypatch):
    def fail(*_):
        raise RuntimeError(message)

    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(torch.distributed, "all_gather_object", fail)
    message = "NCCL error\nDuplicate GPU detected"
    with pytest.raises(RuntimeError, match="Duplicate GPU"):
        ddp.gather(1)
    message = "Connection closed by peer"
    with pytest.raises(UserError, match="another rank has stopped"):
        ddp.gather(1)
