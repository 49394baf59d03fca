"""The flags of scripts that train on the model's own samples."""

from dataclasses import dataclass

from rlhf.flags.base import flag
from rlhf.flags.groups import GenerativeFlags
from rlhf.flags.rewards import MODEL_PART
from rlhf.messages import UserError, n_ranks, notice


@dataclass
class RolloutFlags(GenerativeFlags):
    """training on the model's own samples"""

    trains_on_samples = True

    mini_batch_size: int = flag(
        0, "rollouts in an update, over all ranks. It overrides --num_mini_batches", at_least=1
    )
    num_mini_batches: int = flag(
        4,
        "updates in an epoch. Each gets whole groups, so there are more if this does not divide "
        "--batch_size",
        at_least=1,
        may_change=True,
    )
    missing_eos_penalty: float | None = flag(
        None,
        "subtracted from a truncated answer's score. Default: cap that score at the lowest score "
        "of a finished answer",
    )
    # `Run.stops_early` applies these. The last three are TRL's.
    max_step_kl: float = flag(
        0.1,
        "stop a step's updates once the KL per token from π_old exceeds this. 0: off",
        at_least=0,
    )
    ratio_threshold: float = flag(
        10.0, "stop a step's updates once the mean of π / π_old exceeds this", above=1
    )
    early_stopping: bool = flag(
        False, "stop a step's updates once mean(log π_old − log π) exceeds 1.5 × --target_kl"
    )
    target_kl: float = flag(0.1, "the threshold of --early_stopping, and of nothing else", above=0)

    # These mean something else, or allow less, in a script that trains on its samples.
    batch_size: int = flag(
        0, "prompts in a step, over all ranks. Default: per-device size × accumulation × ranks"
    )
    gradient_accumulation_steps: int = flag(
        1, "multiplies the default --batch_size, and --mini_batch_size", may_change=False
    )
    temperature: float = flag(1.0, "sampling temperature, above 0")
    top_k: int = flag(0, "must be 0, as rollouts must come from the policy itself")
    top_p: float = flag(1.0, "must be 1, as rollouts must come from the policy itself")
    num_eval_prompts: int = 256

    @property
    def trains_on_reward_model(self) -> bool:
        return bool(self.reward_model_name_or_path and self.weights_by_name()[MODEL_PART])

    @property
    def rollouts_per_step(self) -> int:
        return self.batch_size

    @property
    def shuffle_unit(self) -> int:
        """The number of rollouts that a shuffle keeps together: a group."""
        return self.rollouts_per_step // self.batch_size

    @property
    def rollouts_per_update(self) -> int:
        return self.mini_batch_size * self.gradient_accumulation_steps

    def check(self) -> None:
        super().check()
        if not (self.has_reward or self.preview):
            raise UserError("no reward. Give --reward_model_name_or_path or --reward_fn.")
        if self.temperature == 0 or self.top_k or self.top_p < 1:
            raise UserError(
                "rollouts must come from the policy itself, or the gradient and the KL are wrong. "
                "Drop --top_k and --top_p, and keep --temperature above 0."
            )
        parts = self.num_mini_batches * self.gradient_accumulation_steps
        prompts = max(self.batch_size // parts, 1)
        group_size = self.rollouts_per_step // self.batch_size
        self.mini_batch_size = self.mini_batch_size or prompts * group_size
        if self.rollouts_per_update > self.rollouts_per_step:
            raise UserError(
                f"--mini_batch_size × --gradient_accumulation_steps is {self.rollouts_per_update}, "
                f"but a step has only {self.rollouts_per_step}. Lower them, or raise --batch_size."
            )
        if self.rollouts_per_update < n_ranks():
            notice(f"an update has {self.rollouts_per_update} rollouts, so some ranks will idle")
