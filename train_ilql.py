"""ILQL (Snell et al. 2022, arXiv 2206.11871): offline RL from answers that have a reward.

By default the language model π is frozen, and only a small Q head and a V head train. The reward r
is the answer's standardised reward at its last token, and 0 elsewhere.

    G    = r + γ·((1 − λ)·V(s′) + λ·G′)         the λ-return; ′ marks the next token
    L_q  = (Q(s, a) − G)²
    L_v  = |τ − 1[u < 0]|·u²                    with u = Q̄(s, a) − V(s): expectile regression
    loss = mean over answer tokens of L_q + L_v

Q̄ is a copy of Q with no gradient. The sampling logits are log π + decode_beta·H(π)·(Q̄ − V), where
H is the entropy. The λ-return, the factor H and the Q head in rlhf/shared_q.py are our own, for
small data sets. The paper has λ = 0, no H, and an output of Q for each token. Its β is our
decode_beta, and its α our cql_scale. These flags turn on the rest of it:

    --cql_scale           adds L_cql = logsumexp Q(s, ·) − Q(s, a)
    --two_qs              two Q heads; Q̄ is the smaller of their targets
    --alpha               below 1, the targets follow the Q heads by Polyak averaging
    --freeze_model false  π trains on L_awac = −exp(beta·u)·log π(a | s), which at beta = 0 is SFT

L_awac is trlx's. As there, one model carries π and all the heads, where the paper has separate
models. recipes/ilql_hh.toml has trlx's settings.

    python train_ilql.py                # the demo
    torchrun --nproc_per_node 2 train_ilql.py --model_name_or_path MODEL --train_file REWARDED.jsonl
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
from rlhf.flags import GenerativeFlags, flag
from rlhf.heads import ILQLHeads
from rlhf.losses import Stats, ilql_loss
from rlhf.messages import notice, progress
from rlhf.model import Output, Policy
from rlhf.pretrained import add_heads, load_policy
from rlhf.rollout import episode_rewards
from rlhf.run import PolicySampler, Reward, Run, launch
from rlhf.run.optimizer import decay_groups, sharded, warmup_and_decay


@dataclass
class Args(GenerativeFlags):
    """ILQL"""

    tau: float = flag(0.7, "τ, the expectile. Near 1, V nears the best Q", above=0, below=1)
    gamma: float = flag(1.0, "γ, the discount factor", at_least=0, at_most=1)
    cql_scale: float = flag(0.0, "weight of L_cql", at_least=0)
    awac_scale: float = flag(1.0, "weight of L_awac; no effect on a frozen model", at_least=0)
    beta: float = flag(0.0, "β in L_awac: how much more it weights tokens with a high advantage")
    alpha: float = flag(1.0, "Polyak factor of the target heads", above=0, at_most=1)
    steps_for_target_q_sync: int = flag(1, "update the target heads every N steps", at_least=1)
    two_qs: bool = flag(False, "train two Q heads, to limit overestimation")
    decode_beta: list[float] = flag(
        [0.0, 1.4], "the paper's β: values to evaluate. sample.py uses the last", may_change=True
    )
    reward_column: str = flag("reward", "column of rewards. In a pair, they are +1 and −1")
    head_width: int = flag(64, "heads' hidden size. 0: twice the model's", at_least=0)
    freeze_model: bool | None = flag(
        None, "train only the heads. Default: true without --use_peft or --num_layers_unfrozen"
    )
    # Our own.
    lam: float = flag(0.98, "λ of the λ-return", at_least=0, at_most=1)
    shared_q_head: bool = flag(True, "build Q on the model's output embedding")
    dueling: bool = flag(True, "centre the shared Q head on its mean under π")
    entropy_scaling: bool | None = flag(
        None,
        "multiply decode_beta by the entropy of π. Default: true with the shared Q head",
        may_change=True,
    )

    per_device_train_batch_size: int = 16
    num_train_epochs: float = 4.0
    lr_scheduler_type: str = "linear"
    has_grad_scaler = True

    def check(self) -> None:
        super().check()
        if self.freeze_model is None:  # a model that wrote the data gains nothing by imitating it
            self.freeze_model = not self.use_peft and self.num_layers_unfrozen < 0
        self.exclusive("freeze_model", "use_peft")
        if self.entropy_scaling is None:
            self.entropy_scaling = self.shared_q_head
        if self.freeze_model and self.learning_rate is None:
            self.learning_rate = 1e-3  # the heads are small, whatever the model's size


def loss_of(
    output: Output, batch: Batch, n_tokens: int, mean: float, std: float, args: Args
) -> tuple[Tensor, Stats]:
    """A micro-batch's part of the loss. `n_tokens` counts the whole step."""
    logp, _, values = output  # `values` is what ILQLHeads.forward returns
    return ilql_loss(
        logp,
        values.q,
        values.q_logsumexp,
        values.target_q,
        values.v,
        rewards=episode_rewards(batch, mean, std),
        done=batch.is_last,
        n_tokens=n_tokens,
        tau=args.tau,
        gamma=args.gamma,
        lam=args.lam,
        beta=args.beta,
        cql_scale=args.cql_scale,
        awac_scale=0.0 if args.freeze_model else args.awac_scale,
    )


def main(args: Args) -> Path:
    args = resolve(args)  # a frozen copy, with every default filled in
    data = load_data(args, "rewarded")
    run = Run(args, data, show=("losses/loss_q", "losses/loss_v"))
    policy = load_policy(args, data.tokenizer)
    if args.freeze_model:
        policy.net.requires_grad_(False)
    heads = ILQLHeads(
        policy.hidden_size,
        policy.vocab_size,
        args.two_qs,
        args.fused_logprobs,
        width=args.head_width,
        lm_head=policy.net.get_output_embeddings() if args.shared_q_head else None,
        dueling=args.dueling,
        cql=args.cql_scale > 0,
        entropy_scaling=args.entropy_scaling,
    )
    add_heads(policy, heads, args)
    sampler, reward = PolicySampler(args, data, policy), Reward(args, data)

    model: Any = DDP(policy, **prepare_for_ddp(policy)) if world_size() > 1 else policy
    groups, betas = decay_groups(policy, args.weight_decay), (args.adam_beta1, args.adam_beta2)
    optimizer = torch.optim.AdamW(groups, args.learning_rate, betas, fused=True)
    if args.shard_optimizer:
        optimizer = sharded(optimizer)
    schedule = LambdaLR(optimizer, warmup_and_decay(args, run.total_steps))
    scaler = torch.amp.GradScaler(policy.device.type, enabled=policy.dtype == torch.float16)
    run.keep(policy=policy, optimizer=optimizer, schedule=schedule, scaler=scaler)

    std, mean = map(float, torch.std_mean(data.train_rewards()))  # rewards are standardised
    still_random = (1 - args.alpha) ** (run.total_steps // args.steps_for_target_q_sync)
    if still_random > 0.5 and run.total_steps:
        notice(
            f"the target heads will keep {still_random:.0%} of their first weights. Raise --alpha."
        )

    if run.eval_due():
        evaluate(args, run, policy, sampler, reward)
    for step in run.steps():
        # 1. Fit Q to its target G, and V to an upper expectile of Q̄.
        examples = data.examples(step)
        n_tokens = count_answer_tokens(examples)
        metrics = Metrics()
        batches = micro_batches(policy, examples, args.micro_batch_tokens)
        for batch in batches:
            model.require_backward_grad_sync = batch is batches[-1]
            loss, stats = loss_of(model(batch), batch, n_tokens, mean, std, args)
            scaler.scale(loss * world_size()).backward()
            metrics.add(stats)
        totals = metrics.total() | {"tokens": n_tokens}

        scaler.unscale_(optimizer)
        grad_norm = clip_grad_norm_(policy.parameters(), args.max_grad_norm or math.inf).item()
        if math.isfinite(grad_norm):
            optimizer.step()
        else:
            run.count_skipped(totals["loss"], grad_norm)
        scaler.update()
        optimizer.zero_grad(set_to_none=world_size() == 1)
        totals |= {"grad_norm": grad_norm, "lr": optimizer.param_groups[0]["lr"]}
        schedule.step()

        # 2. Move Q̄ towards Q.
        if step % args.steps_for_target_q_sync == 0:
            heads.sync_targets(args.alpha)

        run.log(totals)
        if run.eval_due():
            evaluate(args, run, policy, sampler, reward)
        if run.checkpoint_due():
            run.save_checkpoint()
    return run.save_model()


@torch.no_grad()
def evaluate(args: Args, run: Run, policy: Policy, sampler: PolicySampler, reward: Reward) -> None:
    metrics = Metrics()
    if examples := run.data.held_out():
        n_tokens = count_answer_tokens(examples)
        std, mean = map(float, torch.std_mean(run.data.train_rewards()))
        are_pairs = all(len(example.rewards) == 2 for example in examples)
        for batch in progress(micro_batches(policy, examples, args.micro_batch_tokens)):
            output = policy(batch)
            metrics.add(loss_of(output, batch, n_tokens, mean, std, args)[1])
            if are_pairs:  # how often the chosen answer has the higher mean Q
                q_w, q_l = batch.answer_mean(output.heads.target_q).view(-1, 2).unbind(1)
                metrics.add({"accuracy": (q_w > q_l).sum() / len(examples)})
    samples = []  # ILQL trains no new policy: it steers π as it samples
    for decode_beta in args.decode_beta:
        steer = partial(policy.heads.steer, beta=decode_beta)
        samples += sampler(run.data.eval_prompts, steer=steer, tags={"beta": decode_beta})
    scores = reward(samples)
    run.log_eval(metrics.total(), samples, scores)
    if examples := [sample.as_example() for sample in samples]:
        read = partial(token_values, policy)
        q_minus_v, v = per_token(policy, examples, args.micro_batch_tokens, read)
        run.log_rollouts(samples, scores, q_minus_v=q_minus_v, value=v)


def token_values(policy: Policy, batch: Batch) -> list[Tensor]:
    """For the logs: each token's advantage Q̄ − V, and V."""
    values = policy(batch).heads
    return [values.target_q - values.v, values.v]


if __name__ == "__main__":
    launch(main, Args, demo="ilql")
