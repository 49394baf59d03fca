"""What a run saves after an error or a signal."""

from typing import Any

import torch

from rlhf.ddp import world_size
from rlhf.messages import first_line, notice
from rlhf.run.process.ranks import all_ranks_reach, on_main_rank
from rlhf.run.process.signals import Stopped
from rlhf.run.saving.commands import resume_command


def save_what_is_finished(run: Any, cause: Exception) -> None:
    """Save the finished steps. If this run can save nothing, the result that it replaced returns.

    Saving needs every rank, so it is given up if the others do not fail too.
    """
    progress = run.progress
    is_unsaved = progress.finished > progress.saved and not progress.counts.all_skipped
    # Memory can run out within a backward pass, which leaves the ranks' collectives unmatched.
    can_save = world_size() == 1 or not isinstance(cause, torch.OutOfMemoryError)
    try:
        if is_unsaved and can_save and all_ranks_reach(f"error after step {progress.finished}"):
            save(run, is_signal=isinstance(cause, Stopped))
    except Exception as error:  # reported here, so that the first error is the one raised
        notice(f"could not save the finished steps: {first_line(error)}")
    finally:
        if run.logger and run.saver.folder.bring_result_back():
            progress.saved = run.total_steps  # nothing may now be saved over that result
            run.logger.close()


def save(run: Any, is_signal: bool) -> None:
    """A checkpoint and, if every step is finished, the final model."""
    step, counts = run.progress.finished, run.progress.counts
    try:  # after an error the weights may be damaged, so no older checkpoint is removed
        run.write_checkpoint(step, limit=run.args.save_total_limit if is_signal else None)
    finally:  # the model is smaller than a checkpoint, so it may fit where that did not
        if step == run.total_steps and counts.not_finite <= counts.updates:
            run.guard.check()
            on_main_rank(lambda: run.saver.final_model(step, complete=False))
    is_part_way = step < run.step and run.has_updated()
    also = ", and some updates of the next, which will be repeated" if is_part_way else ""
    go_on = "" if is_signal else f". To go on:\n{resume_command(run.args)}"
    notice(f"saved {step} finished steps{also}{go_on}")
