"""Supervised fine-tuning: maximise the likelihood of the answers. Read this script first.

    loss = −mean over the step's answer tokens of log π(token | everything before it)

The defaults are those of trlx's Alpaca example. Unlike it, we shuffle the data and keep the
trained weights in fp32.

    python train_sft.py                 # the demo
    torchrun --nproc_per_node 2 train_sft.py --model_name_or_path MODEL --train_file DATA.jsonl
"""

from dataclasses import dataclass

import torch

from rlhf.batch import Example, count_answer_tokens
from rlhf.data import load_data
from rlhf.flags import GenerativeFlags
from rlhf.losses import sft_loss
from rlhf.pretrained import load_policy
from rlhf.run import Metrics, Run, Sampler, launch


@dataclass
class Args(GenerativeFlags):
    """SFT"""

    max_steps: int | None = 2400
    learning_rate: float = 2e-5
    adam_beta2: float = 0.95
    weight_decay: float = 1e-6
    eval_steps: int = 100


def main(args: Args) -> None:
    data = load_data(args, "answers")
    run = Run(args, data)
    policy = load_policy(args, data.tokenizer, uniform_loss=True)  # a hint, for speed alone
    sampler = Sampler(args, data, policy)
    model, optimizer = run.start(policy)  # `policy` inside DDP, and AdamW

    def run_loss(examples: list[Example], *, backward: bool) -> dict[str, float]:
        """The loss of these examples, of which each rank runs its share in micro-batches."""
        n_tokens = count_answer_tokens(examples)  # of all ranks, so the split changes nothing
        metrics = Metrics()
        for batch in run.micro_batches(examples):
            loss = sft_loss(model(batch).logp, n_tokens)
            if backward:
                loss.backward()
            metrics.add({"loss": loss})
        return metrics.total() | {"tokens": n_tokens}

    @torch.no_grad()
    def evaluate() -> None:
        held_out = data.held_out()
        metrics = run_loss(held_out, backward=False) if held_out else {}
        run.log_eval(metrics, sampler(data.eval_prompts))

    if run.step == 0:  # not when resuming
        evaluate()
    for step in run.steps():  # from 1; it also sets the learning rate
        metrics = run_loss(data.examples(step), backward=True)
        metrics["grad_norm"] = optimizer.clip_grad_norm()
        optimizer.step_if_finite(metrics["loss"])  # and clear the gradients

        run.log(metrics)
        if run.eval_due():
            evaluate()
        if run.checkpoint_due():
            run.save_checkpoint()
    run.save_model()


if __name__ == "__main__":
    launch(main, Args, demo="sft")
