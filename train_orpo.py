"""ORPO (Hong, Lee and Thorne 2024, arXiv 2403.07691): preferences with no reference model.

    a = an answer's mean log-prob per token           w is the chosen answer, l the rejected
    d = log odds(a_w) − log odds(a_l)                 odds(a) = eᵃ / (1 − eᵃ)
    loss = NLL(chosen sequence) − β·mean over pairs of log σ(d)

The defaults are those of the authors' UltraFeedback run, and as in their code the NLL covers the
prompt too. Unlike it, we compare a conversation's last turn, and add no BOS that inference lacks.

    python train_orpo.py                # the demo
    torchrun --nproc_per_node 2 train_orpo.py --model_name_or_path MODEL --train_file PAIRS.jsonl
"""

import math
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils import clip_grad_norm_
from torch.optim.lr_scheduler import LambdaLR

from rlhf.batch import Example
from rlhf.data import load_data
from rlhf.flags import GenerativeFlags, flag
from rlhf.losses import orpo_loss
from rlhf.pretrained import load_policy
from rlhf.run import Metrics, PolicySampler, Reward, Run, launch, world_size
from rlhf.run.distributed import micro_batches, prepare_for_ddp
from rlhf.run.optimizer import decay_groups, sharded, warmup_and_decay


@dataclass
class Args(GenerativeFlags):
    """ORPO"""

    beta: float = flag(0.25, "the weight of the odds-ratio term (the paper's λ)", at_least=0)
    nll_on_prompt: bool = flag(True, "false: the NLL covers only the chosen answer")

    max_length: int | None = 2048
    num_train_epochs: float = 5.0
    learning_rate: float = 1.41e-5
    lr_scheduler_type: str = "cosine"
    gradient_checkpointing: bool = True
    has_grad_scaler = True


def main(args: Args) -> None:
    data = load_data(args, "pairs")
    run = Run(args, data, show=("loss", "rewards/margins", "rewards/accuracies"))
    policy = load_policy(args, data.tokenizer)
    sampler, reward = PolicySampler(args, data, policy), Reward(args, data)

    model = DDP(policy, **prepare_for_ddp(policy)) if world_size() > 1 else policy
    no_sync = getattr(model, "no_sync", nullcontext)
    groups, betas = decay_groups(policy, args.weight_decay), (args.adam_beta1, args.adam_beta2)
    optimizer = torch.optim.AdamW(groups, args.learning_rate, betas, fused=True)
    if args.shard_optimizer:
        optimizer = sharded(optimizer)
    schedule = LambdaLR(optimizer, warmup_and_decay(args, run.total_steps))
    scaler = torch.amp.GradScaler(policy.device.type, enabled=policy.dtype == torch.float16)
    run.keep(policy=policy, optimizer=optimizer, schedule=schedule, scaler=scaler)

    def run_loss(pairs: list[Example], *, backward: bool) -> dict[str, float]:
        """The loss of these pairs, of which each rank runs its share in micro-batches."""
        chosen = [pair.sequences[0] for pair in pairs]
        n_tokens = sum(len(s.ids) - 1 if args.nll_on_prompt else sum(s.is_answer) for s in chosen)
        metrics = Metrics()
        batches = micro_batches(policy, pairs, args.micro_batch_tokens, args.nll_on_prompt)
        for batch in batches:
            with nullcontext() if batch is batches[-1] else no_sync():
                # Pair after pair: the prompt if included, the chosen answer, the rejected one.
                logp = model(batch).logp  # [N]
                a_w, a_l = batch.answer_mean(logp).view(-1, 2).unbind(1)  # [pairs] each
                chosen_logp = logp[batch.seq % 2 == 0]
                loss, stats = orpo_loss(chosen_logp, a_w, a_l, n_tokens, len(pairs), beta=args.beta)
                if backward:
                    scaler.scale(loss * world_size()).backward()
            metrics.add(stats)
        return metrics.total() | {"tokens": n_tokens}

    @torch.no_grad()
    def evaluate() -> None:
        held_out = data.held_out()
        metrics = run_loss(held_out, backward=False) if held_out else {}
        samples = sampler(data.eval_prompts)
        run.log_eval(metrics, samples, reward(samples))

    if run.eval_due():
        evaluate()
    for step in run.steps():
        metrics = run_loss(data.examples(step), backward=True)
        scaler.unscale_(optimizer)
        grad_norm = clip_grad_norm_(policy.parameters(), args.max_grad_norm or math.inf).item()
        if math.isfinite(grad_norm):
            optimizer.step()
        else:
            run.count_skipped(metrics["loss"], grad_norm)
        scaler.update()
        optimizer.zero_grad(set_to_none=world_size() == 1)
        metrics |= {"grad_norm": grad_norm, "lr": optimizer.param_groups[0]["lr"]}
        schedule.step()

        run.log(metrics)
        if run.eval_due():
            evaluate()
        if run.checkpoint_due():
            run.save_checkpoint()
    run.save_model()


if __name__ == "__main__":
    launch(main, Args, demo="orpo")
