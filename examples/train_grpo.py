"""GRPO (Shao et al. 2024, arXiv 2402.03300): `train_ppo.py`, copied and changed.

Each prompt gets a group of answers, and their scores take the place of a value head:

    Â    = an answer's score, whitened within its group      ρ = π / π_old      ρ_ref = π_ref / π
    loss = mean over answer tokens of max(−Â·ρ, −Â·clip(ρ, 1 ± ε)) + β·(ρ_ref − log ρ_ref − 1)

The paper averages within each answer first; here every token weighs the same. --batch_size counts
prompts, and --mini_batch_size answers; if unset, a pass has 8 × --group_size updates.

    python -m examples.train_grpo --model_name_or_path MODEL --train_file PROMPTS.jsonl \\
        --reward_fn FILE.py:NAME
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlhf.batch import Batch, Example, count_answer_tokens
from rlhf.data import load_data
from rlhf.flags import RolloutFlags, flag
from rlhf.losses import ppo_policy_loss
from rlhf.model import Reference
from rlhf.pretrained import load_policy
from rlhf.rollout import RolloutBuffer, rollout_stats, whiten
from rlhf.run import Metrics, Run, Sampler, launch, mean_of


@dataclass
class Args(RolloutFlags):
    """GRPO"""

    group_size: int = flag(4, "answers to each prompt", at_least=2)
    ppo_epochs: int = flag(1, "passes over each step's rollouts", at_least=1)
    cliprange: float = flag(0.2, "ε, how far the ratio may usefully move", above=0)
    beta: float = flag(0.04, "the weight of the KL from the reference", at_least=0)

    per_device_train_batch_size: int = 8
    max_steps: int | None = 200
    learning_rate: float = 1.5e-5
    save_steps: int = 50

    @property
    def rollouts_per_step(self) -> int:  # --mini_batch_size is checked against it
        return self.batch_size * self.group_size


def main(args: Args) -> None:
    data = load_data(args, "prompts")
    run = Run(args, data, show=("env/reward_mean", "objective/kl"))
    policy = load_policy(args, data.tokenizer, lora_dropout=False)  # it would put noise in ρ
    reference = Reference(policy)
    sampler = Sampler(args, data, policy)  # it holds the reward model, too
    model, optimizer = run.start(policy)  # `policy` inside DDP, and AdamW

    def old_and_reference(batch: Batch) -> list[Tensor]:
        """What a token had before the updates. The sampler's cache would round differently."""
        return [policy(batch, args.temperature).logp, reference(batch, args.temperature).logp]

    def collect(step: int) -> tuple[RolloutBuffer, dict[str, float]]:
        """Sample and score a step's rollouts, and work out how good each token was."""
        prompts = [prompt for prompt in data.prompts(step) for _ in range(args.group_size)]
        samples = sampler(prompts, step)
        rollouts = [sample.as_example() for sample in samples]
        lengths = torch.tensor([rollout.n_answer_tokens for rollout in rollouts])
        scores = torch.tensor([sample.reward for sample in samples])

        logp, ref_logp = run.per_token(rollouts, old_and_reference)  # [N], no gradient
        relative = torch.cat([whiten(group) for group in scores.split(args.group_size)])
        advantages = relative.repeat_interleave(lengths)
        buffer = RolloutBuffer(rollouts, logp=logp, ref_logp=ref_logp, advantages=advantages)
        return buffer, rollout_stats(scores, logp, ref_logp)

    def update(minibatch: list[Example], buffer: RolloutBuffer) -> dict[str, float]:
        """One update of the weights, of which each rank runs its share in micro-batches."""
        n_tokens = count_answer_tokens(minibatch)
        metrics = Metrics()
        for batch in run.micro_batches(minibatch):
            old = buffer.at(batch)
            logp = model(batch, args.temperature).logp
            policy_loss, policy_stats = ppo_policy_loss(
                logp, old.logp, old.advantages, n_tokens, cliprange=args.cliprange
            )
            log_ratio = old.ref_logp - logp
            loss = policy_loss + args.beta * (log_ratio.exp() - log_ratio - 1).sum() / n_tokens
            loss.backward()
            metrics.add(policy_stats | {"loss": loss})

        totals = metrics.total() | {"tokens": n_tokens, "grad_norm": optimizer.clip_grad_norm()}
        optimizer.step_if_finite(totals["loss"])
        return totals

    def evaluate() -> None:
        run.log_eval({}, sampler(data.eval_prompts))

    if run.step == 0:  # not when resuming
        evaluate()
    for step in run.steps():
        buffer, rollout_metrics = collect(step)

        updates = []
        for epoch in range(args.ppo_epochs):
            minibatches = buffer.minibatches(args.rollouts_per_update, [args.seed, step, epoch])
            updates += [update(minibatch, buffer) for minibatch in minibatches]

        run.log(mean_of(updates) | rollout_metrics)
        if run.eval_due():
            evaluate()
        if run.checkpoint_due():
            run.save_checkpoint()
    run.save_model()


if __name__ == "__main__":
    launch(main, Args)
