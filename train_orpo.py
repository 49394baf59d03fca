"""ORPO (Hong, Lee and Thorne 2024, arXiv 2403.07691): preferences with no reference model.

    a = an answer's mean log-prob per token           w is the chosen answer, l the rejected
    d = log odds(a_w) − log odds(a_l)                 odds(a) = eᵃ / (1 − eᵃ)
    loss = NLL(chosen sequence) − β·mean over pairs of log σ(d)

The defaults are those of the authors' UltraFeedback run, and as in their code the NLL covers the
prompt too. Unlike it, we compare a conversation's last turn, and add no BOS that inference lacks.

    python train_orpo.py                # the demo
    torchrun --nproc_per_node 2 train_orpo.py --model_name_or_path MODEL --train_file PAIRS.jsonl
"""

from dataclasses import dataclass

import torch

from rlhf.batch import Example
from rlhf.data import load_data
from rlhf.flags import GenerativeFlags, flag
from rlhf.losses import orpo_loss
from rlhf.pretrained import load_policy
from rlhf.run import Metrics, Run, Sampler, launch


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


def main(args: Args) -> None:
    data = load_data(args, "pairs")
    run = Run(args, data, show=("loss", "rewards/margins", "rewards/accuracies"))
    policy = load_policy(args, data.tokenizer)
    sampler = Sampler(args, data, policy)
    model, optimizer = run.start(policy)  # `policy` inside DDP, and AdamW

    def run_loss(pairs: list[Example], *, backward: bool) -> dict[str, float]:
        """The loss of these pairs, of which each rank runs its share in micro-batches."""
        chosen = [pair.sequences[0] for pair in pairs]
        n_tokens = sum(len(s.ids) - 1 if args.nll_on_prompt else sum(s.is_answer) for s in chosen)
        metrics = Metrics()
        for batch in run.micro_batches(pairs, include_prompt=args.nll_on_prompt):
            # Pair after pair: the prompt if it is included, the chosen answer, the rejected one.
            logp = model(batch).logp  # [N]
            a_w, a_l = batch.answer_mean(logp).view(-1, 2).unbind(1)  # [pairs] each
            chosen_logp = logp[batch.seq % 2 == 0]
            loss, stats = orpo_loss(chosen_logp, a_w, a_l, n_tokens, len(pairs), beta=args.beta)
            if backward:
                loss.backward()
            metrics.add(stats)
        return metrics.total() | {"tokens": n_tokens}

    @torch.no_grad()
    def evaluate() -> None:
        held_out = data.held_out()
        metrics = run_loss(held_out, backward=False) if held_out else {}
        run.log_eval(metrics, sampler(data.eval_prompts))

    if run.step == 0:  # not when resuming
        evaluate()
    for step in run.steps():
        metrics = run_loss(data.examples(step), backward=True)
        metrics["grad_norm"] = optimizer.clip_grad_norm()
        optimizer.step_if_finite(metrics["loss"])

        run.log(metrics)
        if run.eval_due():
            evaluate()
        if run.checkpoint_due():
            run.save_checkpoint()
    run.save_model()


if __name__ == "__main__":
    launch(main, Args, demo="orpo")
