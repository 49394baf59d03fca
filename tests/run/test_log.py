import pytest

from tests import running


def test_tensorboard_holds_the_metrics_and_samples(train):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    folder = train("sft", report_to="tensorboard")
    board = events.EventAccumulator(str(folder / "tensorboard")).Reload()
    assert [e.value for e in board.Scalars("loss")] == pytest.approx(
        [r["loss"] for r in running.steps(folder)]
    )
    table = board.Tensors("samples/text_summary")[-1].tensor_proto.string_val[0].decode()
    assert running.read_log(folder, "samples")[-1]["prompt"] in table


def test_wandb_offline(argv, tmp_path):
    pytest.importorskip("wandb")
    folder = tmp_path / "out"
    running.Ranks("sft", argv("sft", folder, report_to="wandb"), 1, tmp_path / "log").succeed()
    [record] = folder.glob("wandb/offline-run-*/run-*.wandb")
    assert repr(running.steps(folder)[0]["loss"]).encode() in record.read_bytes()
    tables = [
        path.read_text(encoding="utf-8")
        for path in folder.glob("wandb/offline-run-*/**/*.table.json")
    ]
    assert tables and all(
        running.read_log(folder, "samples")[0]["prompt"] in table for table in tables
    )
