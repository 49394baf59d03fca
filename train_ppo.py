"""PPO (Schulman et al. 2017, arXiv 1707.06347) for language (Ziegler et al. 2019, 1909.08593).

A step samples and scores answers, estimates each token's advantage, and then takes one update for
each minibatch:

    r    = −κ·(log π_old − log π_ref), plus the answer's score at its last token
    A    = GAE(r, V_old)        G = A + V_old        Â = A − mean(A)        ρ = π / π_old
    L_π  = max(−Â·ρ, −Â·clip(ρ, 1 − ε, 1 + ε))
    L_v  = ½·max((V − G)², (clip(V, V_old − ε_v, V_old + ε_v) − G)²)
    loss = mean over answer tokens of L_π + vf_coef·L_v

π_old is the policy that sampled, π_ref the policy before training, and V a linear head on the
policy. Ziegler writes β for κ and ρ for π_ref; Schulman writes r(θ) for ρ. The value clip is from
OpenAI's code, and there is no entropy bonus. Against a reward model, κ adapts to hold the KL from
π_ref at a target (Ziegler's section 2.2); against a reward function it is small and fixed.

Our changes: that controller is damped; scores are standardised by their running mean and standard
deviation; advantages are centred but not scaled; a truncated answer cannot outscore a finished one,
unless the model only continues text; a step stops early if π moves too far; and only a LoRA adapter
is trained. The defaults take one epoch, with λ = 1. recipes/ppo_sharegpt.toml has MedicalGPT's.

    python train_ppo.py                 # the demo
    torchrun --nproc_per_node 2 train_ppo.py --model_name_or_path MODEL \\
        --reward_model_name_or_path REWARD_MODEL --train_file PROMPTS.jsonl
"""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils import clip_grad_norm_
from torch.optim.lr_scheduler import LambdaLR

from rlhf.batch import Batch, count_answer_tokens
from rlhf.data import load_data, resolve
from rlhf.ddp import Metrics, micro_batches, per_token, prepare_for_ddp, world_size
from rlhf.flags import RolloutFlags, flag
from rlhf.heads import ValueHead
from rlhf.kl import kl_controller
from rlhf.losses import ppo_policy_loss, ppo_value_loss
from rlhf.model import Policy, Reference
from rlhf.pretrained import add_heads, load_policy
from rlhf.rollout import (
    RewardScale,
    RolloutBuffer,
    gae,
    penalize_truncated,
    rollout_stats,
    token_rewards,
    whiten,
)
from rlhf.run import PolicySampler, Reward, Run, launch
from rlhf.run.metrics import mean_of, mean_over_tokens, sampler_gap
from rlhf.run.optimizer import decay_groups, sharded, warmup_and_decay


@dataclass
class Args(RolloutFlags):
    """PPO"""

    group_size: int = flag(4, "answers sampled for each prompt", at_least=1)
    ppo_epochs: int = flag(1, "epochs over each step's rollouts", at_least=1)
    gamma: float = flag(1.0, "γ, the discount factor", at_least=0, at_most=1)
    lam: float = flag(1.0, "λ of GAE", at_least=0, at_most=1)
    cliprange: float = flag(0.2, "ε, the clip range of the probability ratio", above=0)
    cliprange_value: float = flag(2.0, "ε_v, the clip range of the values", above=0)
    vf_coef: float = flag(0.01, "weight of the value loss", at_least=0)
    init_kl_coef: float = flag(
        None, "κ at the start. Default: 0.2 if it adapts, else 0.03", at_least=0
    )
    adap_kl_ctrl: bool | None = flag(
        None, "adapt κ. Default: true with a reward model, unless --init_kl_coef is given"
    )
    kl_target: float = flag(2.0, "the KL from π_ref that κ aims at, in nats per answer", above=0)
    kl_horizon: float | None = flag(None, "use Ziegler's controller, with this horizon", above=0)
    standardize_rewards: bool = flag(True, "standardise the scores")
    reward_baseline: float = flag(0.0, "subtracted from the scores if they are not standardised")
    whiten_advantages: bool | None = flag(
        None, "scale the advantages to variance 1. Default: true if scores are not standardised"
    )

    max_steps: int | None = 200
    use_peft: bool = True
    lr_scheduler_type: str = "linear"
    temperature: float = 0.8
    learning_rate_at_7b = 5e-6  # not a flag: the default learning rate is scaled from it
    has_grad_scaler = True

    @property
    def rollouts_per_step(self) -> int:
        return self.batch_size * self.group_size

    def check(self) -> None:
        super().check()
        if self.whiten_advantages is None:  # if all scores are equal, it would amplify noise
            self.whiten_advantages = not self.standardize_rewards
        if self.adap_kl_ctrl is None:  # a learned reward is wrong far from π_ref; a checker is not
            self.adap_kl_ctrl = self.trains_on_reward_model and self.init_kl_coef is None
        if self.init_kl_coef is None:
            self.init_kl_coef = 0.2 if self.adap_kl_ctrl else 0.03


def old_outputs(
    policy: Policy, reference: Reference, temperature: float, batch: Batch
) -> list[Tensor]:
    """log π_old, V_old and log π_ref. The sampler's own log-probs would round differently."""
    logp, _, values = policy(batch, temperature)
    return [logp, values, reference(batch, temperature).logp]


def main(args: Args) -> Path:
    args = resolve(args)  # a frozen copy, with every default filled in
    data = load_data(args, "prompts")
    run = Run(args, data, show=("env/reward_mean", "objective/kl"))
    # No dropout, so that π / π_old is 1 at the first update.
    policy = load_policy(args, data.tokenizer, lora_dropout=False)
    reference = Reference(policy)
    add_heads(policy, ValueHead(policy.hidden_size), args)
    sampler, reward = PolicySampler(args, data, policy), Reward(args, data)
    scale = RewardScale(mean=args.reward_baseline, enabled=args.standardize_rewards)
    kl = kl_controller(args.init_kl_coef, args.adap_kl_ctrl, args.kl_target, args.kl_horizon)

    model: Any = DDP(policy, **prepare_for_ddp(policy)) if world_size() > 1 else policy
    groups, betas = decay_groups(policy, args.weight_decay), (args.adam_beta1, args.adam_beta2)
    optimizer = torch.optim.AdamW(groups, args.learning_rate, betas, fused=True)
    if args.shard_optimizer:
        optimizer = sharded(optimizer)
    schedule = LambdaLR(optimizer, warmup_and_decay(args, run.total_steps))
    scaler = torch.amp.GradScaler(policy.device.type, enabled=policy.dtype == torch.float16)
    run.keep(policy=policy, optimizer=optimizer, schedule=schedule, scaler=scaler)
    run.keep(kl=kl, scale=scale)  # checkpoints save and restore whatever is kept

    if run.eval_due():
        evaluate(run, sampler, reward)
    for step in run.steps():
        # 1. Sample answers from π_old.
        prompts = [prompt for prompt in data.prompts(step) for _ in range(args.group_size)]
        samples = sampler(prompts, step)
        rollouts = [sample.as_example() for sample in samples]
        run.lap("sampling")

        # 2. Score each answer, and compute each token's log-probs and value.
        raw_scores = torch.tensor(reward(samples))  # [rollouts]
        ended = torch.tensor([sample.completion.ended for sample in samples])
        scores = penalize_truncated(raw_scores, ended, args.missing_eos_penalty, data.answers_end)
        normalized = scale.update_and_normalize(scores)
        compute = partial(old_outputs, policy, reference, args.temperature)
        logp, values, ref_logp = per_token(policy, rollouts, args.micro_batch_tokens, compute)
        run.lap("scoring")

        # 3. Estimate the advantages. Each tensor is [N], over the tokens of all answers.
        lengths = [rollout.n_answer_tokens for rollout in rollouts]
        rewards = token_rewards(logp - ref_logp, normalized, lengths, kl.coef)
        advantages = gae(rewards, values, lengths, args.gamma, args.lam)
        returns = advantages + values
        advantages = whiten(advantages, scale=bool(args.whiten_advantages))
        buffer = RolloutBuffer(
            rollouts, logp=logp, values=values, returns=returns, advantages=advantages
        )
        run.log_rollouts(samples, scores, advantage=advantages, kl=logp - ref_logp, value=values)

        # 4. Optimise the clipped loss: one update for each minibatch of each epoch.
        updates, size, seed = [], args.rollouts_per_update, [args.seed, step]
        for minibatch in buffer.epochs(args.ppo_epochs, size, seed, args.shuffle_unit):
            n_tokens = count_answer_tokens(minibatch)
            metrics = Metrics()
            batches = micro_batches(policy, minibatch, args.micro_batch_tokens)
            for batch in batches:
                model.require_backward_grad_sync = batch is batches[-1]
                old = buffer.at(batch)
                new_logp, entropy, v = model(batch, args.temperature, entropy=True)
                policy_loss, policy_stats = ppo_policy_loss(
                    new_logp, old.logp, old.advantages, n_tokens, cliprange=args.cliprange
                )
                value_loss, value_stats = ppo_value_loss(
                    v, old.values, old.returns, n_tokens, cliprange=args.cliprange_value
                )
                loss = policy_loss + args.vf_coef * value_loss
                scaler.scale(loss * world_size()).backward()  # DDP averages, and we want the sum
                metrics.add(policy_stats | value_stats | {"loss": loss})
                metrics.add({"ppo/policy/entropy": entropy.sum() / n_tokens})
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
            updates.append(totals | {"tokens": n_tokens, "grad_norm": grad_norm})
        run.lap("updates")

        totals = mean_of(updates) | rollout_stats(raw_scores, logp, ref_logp)
        totals |= sampler_gap(samples, logp)
        totals |= {"objective/kl_coef": kl.coef, "lr": optimizer.param_groups[0]["lr"]}
        value_error = mean_over_tokens(updates, "ppo/val/error")
        totals["ppo/val/var_explained"] = buffer.explained_variance(value_error)

        # 5. If the controller is adaptive, move κ to bring the KL from π_ref to its target.
        kl.update(totals.get("objective/kl", 0), len(rollouts))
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
    launch(main, Args, demo="ppo")
