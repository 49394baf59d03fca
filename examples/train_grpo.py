"""GRPO (Shao et al. 2024, arXiv 2402.03300): `train_ppo.py` without a value function.

Each prompt gets a group of answers, and an answer's advantage comes from comparing it with them.
The KL from π_ref, the policy before training, moves from the reward into the loss:

    Â    = (score − the group's mean) / the group's standard deviation
    L_π  = max(−Â·ρ, −Â·clip(ρ, 1 − ε, 1 + ε))          ρ = π / π_old
    KL   = ρ_ref − log ρ_ref − 1                        ρ_ref = π_ref / π
    loss = mean over answer tokens of L_π + β·KL

This is one outer iteration of the paper's Algorithm 1: π_ref and the reward stay fixed. By default
a step is one update, so π is still π_old, ρ is 1 and the clip does nothing. ρ still has the
gradient of log π, which makes this REINFORCE with the group's mean as its baseline.

Against a reward model, β adapts to hold the KL at a target, as κ does in `train_ppo.py`.
Against a reward function, we follow DAPO (Yu et al. 2025, arXiv 2503.14476): β is 0, and groups
whose scores are all equal are dropped, though we sample no replacements. Also as in DAPO, every
token has the same weight, where the paper averages within each answer first. Our changes: a
truncated answer cannot outscore a finished one; a step of several updates stops early if π moves
too far; and only a LoRA adapter is trained.

    python -m examples.train_grpo --model_name_or_path MODEL --train_file PROMPTS.jsonl \\
        --reward_fn FILE.py:NAME
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils import clip_grad_norm_
from torch.optim.lr_scheduler import LambdaLR

from rlhf.batch import count_answer_tokens
from rlhf.data import load_data, resolve
from rlhf.ddp import Metrics, micro_batches, per_token, prepare_for_ddp, world_size
from rlhf.flags import RolloutFlags, flag
from rlhf.kl import kl_controller
from rlhf.losses import ppo_policy_loss
from rlhf.model import Reference
from rlhf.pretrained import load_policy
from rlhf.rollout import RolloutBuffer, kl_and_entropy, penalize_truncated, rollout_stats, whiten
from rlhf.run import PolicySampler, Reward, Run, launch
from rlhf.run.metrics import mean_of, sampler_gap
from rlhf.run.optimizer import decay_groups, sharded, warmup_and_decay


@dataclass
class Args(RolloutFlags):
    """GRPO"""

    group_size: int = flag(8, "G, the answers sampled for each prompt", at_least=2)
    ppo_epochs: int = flag(1, "μ, the epochs over each step's rollouts", at_least=1)
    cliprange: float = flag(0.2, "ε, the clip range of the probability ratio", above=0)
    beta: float = flag(None, "β at the start. Default: 0.2 if it adapts, else 0", at_least=0)
    adap_kl_ctrl: bool | None = flag(
        None, "adapt β. Default: true with a reward model, unless --beta is given"
    )
    kl_target: float = flag(2.0, "the KL from π_ref that β aims at, in nats per answer", above=0)
    kl_horizon: float | None = flag(None, "use Ziegler's controller, with this horizon", above=0)
    drop_tied_groups: bool | None = flag(
        None, "skip groups whose scores are all equal. Default: true if β is 0"
    )

    num_mini_batches: int = 1
    max_steps: int | None = 200
    use_peft: bool = True
    lr_scheduler_type: str = "linear"
    temperature: float = 0.8
    learning_rate_at_7b = 4e-6  # not a flag: the default learning rate is scaled from it
    has_grad_scaler = True

    @property
    def rollouts_per_step(self) -> int:
        return self.batch_size * self.group_size

    def check(self) -> None:
        super().check()
        if self.adap_kl_ctrl is None:  # a learned reward is wrong far from π_ref; a checker is not
            self.adap_kl_ctrl = self.trains_on_reward_model and self.beta is None
        if self.beta is None:
            self.beta = 0.2 if self.adap_kl_ctrl else 0.0
        if self.drop_tied_groups is None:  # the KL term has a gradient on tied groups too
            self.drop_tied_groups = self.beta == 0


def main(args: Args) -> Path:
    args = resolve(args)  # a frozen copy, with every default filled in
    data = load_data(args, "prompts")
    run = Run(args, data, show=("env/reward_mean", "response_length"))
    # No dropout, so that π / π_old is 1 at the first update.
    policy = load_policy(args, data.tokenizer, lora_dropout=False)
    reference = Reference(policy) if args.beta else None
    sampler, reward = PolicySampler(args, data, policy), Reward(args, data)

    model: Any = DDP(policy, **prepare_for_ddp(policy)) if world_size() > 1 else policy
    groups, betas = decay_groups(policy, args.weight_decay), (args.adam_beta1, args.adam_beta2)
    optimizer = torch.optim.AdamW(groups, args.learning_rate, betas, fused=True)
    if args.shard_optimizer:
        optimizer = sharded(optimizer)
    schedule = LambdaLR(optimizer, warmup_and_decay(args, run.total_steps))
    scaler = torch.amp.GradScaler(policy.device.type, enabled=policy.dtype == torch.float16)
    run.keep(policy=policy, optimizer=optimizer, schedule=schedule, scaler=scaler)
    kl = kl_controller(args.beta, args.adap_kl_ctrl, args.kl_target, args.kl_horizon)
    if args.adap_kl_ctrl:
        run.keep(kl=kl)

    if run.eval_due():
        evaluate(run, sampler, reward)
    for step in run.steps():
        # 1. Sample a group of answers to each prompt from π_old, and score them.
        prompts = [prompt for prompt in data.prompts(step) for _ in range(args.group_size)]
        samples = sampler(prompts, step)
        run.lap("sampling")
        raw_scores = torch.tensor(reward(samples)).view(-1, args.group_size)  # [prompts, G]
        ended = torch.tensor([sample.completion.ended for sample in samples]).view_as(raw_scores)
        scores = penalize_truncated(raw_scores, ended, args.missing_eos_penalty, data.answers_end)

        # 2. Every token of an answer gets the answer's score, whitened within its group.
        rollouts = [sample.as_example() for sample in samples]
        lengths = torch.tensor([rollout.n_answer_tokens for rollout in rollouts], dtype=torch.long)
        advantages = whiten(scores).flatten().repeat_interleave(lengths)  # [N]
        buffer = RolloutBuffer(rollouts, advantages=advantages)
        run.log_rollouts(
            samples, scores.flatten(), group_size=args.group_size, advantage=advantages
        )

        # 3. Drop the groups whose scores are all equal. No term of the loss sees them.
        if args.drop_tied_groups:
            differs = scores.amax(1) > scores.amin(1)  # [prompts]
            buffer = buffer.select(differs.repeat_interleave(args.group_size))

        # 4. If there are several updates, π will move away from π_old, so store its log-probs.
        if args.ppo_epochs > 1 or args.rollouts_per_update < len(buffer.examples):
            [buffer.tensors["logp"]] = per_token(
                policy,
                buffer.examples,
                args.micro_batch_tokens,
                lambda batch: [policy(batch, args.temperature).logp],
            )
        run.lap("scoring")

        # 5. Optimise the clipped loss: one update for each minibatch of each epoch.
        updates, size, seed = [], args.rollouts_per_update, [args.seed, step]
        for minibatch in buffer.epochs(args.ppo_epochs, size, seed, args.shuffle_unit):
            n_tokens = count_answer_tokens(minibatch)
            metrics = Metrics()
            batches = micro_batches(policy, minibatch, args.micro_batch_tokens)
            for batch in batches:
                model.require_backward_grad_sync = batch is batches[-1]
                old = buffer.at(batch)
                logp = model(batch, args.temperature).logp  # [N]
                old_logp = getattr(old, "logp", logp.detach())  # in a step's only update, π_old = π
                loss, stats = ppo_policy_loss(
                    logp, old_logp, old.advantages, n_tokens, cliprange=args.cliprange
                )
                if reference:
                    ref_logp = reference(batch, args.temperature).logp
                    log_ratio = ref_logp - logp
                    loss = loss + kl.coef * (log_ratio.exp() - log_ratio - 1).sum() / n_tokens
                    stats |= kl_and_entropy(old_logp, ref_logp, len(minibatch))
                scaler.scale(loss * world_size()).backward()  # DDP averages, and we want the sum
                metrics.add(stats | {"loss": loss})
            totals = metrics.total()
            if run.stops_early(totals):  # π is too far from π_old: see --max_step_kl
                optimizer.zero_grad(set_to_none=world_size() == 1)
                break

            scaler.unscale_(optimizer)
            grad_norm = clip_grad_norm_(policy.parameters(), args.max_grad_norm or math.inf).item()
            if math.isfinite(grad_norm):
                optimizer.step()
            else:
                run.count_skipped(totals["loss"], grad_norm)
            scaler.update()
            optimizer.zero_grad(set_to_none=world_size() == 1)
            updates.append(totals | {"grad_norm": grad_norm})
        run.lap("updates")

        totals = mean_of(updates) | rollout_stats(raw_scores.flatten(), None, None, len(advantages))
        totals |= sampler_gap(samples, buffer.tensors.get("logp"))
        totals |= {"objective/kl_coef": kl.coef, "lr": optimizer.param_groups[0]["lr"]}

        # 6. If the controller is adaptive, move β to bring the KL from π_ref to its target.
        kl.update(totals.get("objective/kl", args.kl_target), len(rollouts))
        schedule.step()

        run.log(totals)
        if run.eval_due():
            evaluate(run, sampler, reward)
        if run.checkpoint_due():
            run.save_checkpoint()
    return run.save_model()


def evaluate(run: Run, sampler: PolicySampler, reward: Reward) -> None:
    samples = sampler(run.data.eval_prompts)
    run.log_eval({}, samples, reward(samples))


if __name__ == "__main__":
    launch(main, Args)
