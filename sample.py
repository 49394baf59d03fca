"""Generate from any model, output folder, checkpoint or adapter, as it was trained to be prompted.

    python sample.py --model_name_or_path FOLDER                        # chat in the terminal
    python sample.py --model_name_or_path FOLDER --prompt "Name a bird."
    python sample.py --model_name_or_path FOLDER --prompts_file IN.jsonl --output_file OUT.jsonl

With --reward_fn or --reward_model_name_or_path it scores each answer. --best_of N then keeps the
best of N, which is the baseline to compare a trained model with. --num_samples N writes all N
instead and, if every reward is 0 or 1, prints pass@k.

The model is sampled with the temperature, stop strings and ILQL --decode_beta of its run.
"""

import json
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from rlhf.data import Prompt, resolve
from rlhf.data.prompts import prompt_encoder, prompt_from_turns, prompts_to_sample
from rlhf.flags import InferenceFlags, flag
from rlhf.generate import generate
from rlhf.messages import UserError, notice
from rlhf.pretrained import load_ilql_heads, load_policy
from rlhf.pretrained.save import stop_at
from rlhf.run import Reward, Sample, converse, launch
from rlhf.run.metrics import conversation_details, pass_at_k, reward_summary, standard_error
from rlhf.run.sampler import sampling_of
from rlhf.run.samples import variants
from rlhf.run.scoring import check_reward


@dataclass
class Args(InferenceFlags):
    """prompts and outputs"""

    prompt: str | None = flag(None, "a single prompt")
    prompts_file: str | None = flag(None, "a file of prompts, in any layout", path=True)
    output_file: str | None = flag(None, "JSON Lines file for the answers. Default: stdout")
    system: str | None = flag(None, "a system message for --prompt or the chat")
    decode_beta: float | None = flag(None, "ILQL's steering strength. Default: its run's")
    best_of: int = flag(1, "sample N answers to each prompt, and keep the best", at_least=1)
    num_samples: int | None = flag(None, "write N answers to a prompt, and its columns", at_least=1)

    @property
    def written(self) -> int:
        """The number of answers that are written for each prompt."""
        return self.num_samples or 1

    def check(self) -> None:
        super().check()
        self.exclusive("prompt", "prompts_file")
        if self.output_file and not self.prompts_file:
            raise UserError("--output_file needs --prompts_file. Add it, or drop this.")
        if (path := self.output_file) and Path(path).exists() and Path(path).stat().st_size:
            raise UserError(f"{path} exists. Remove it, or give another --output_file.")
        if self.best_of > 1 and not self.has_reward:
            raise UserError(
                "--best_of needs a reward. Add --reward_fn or --reward_model_name_or_path."
            )
        if self.written > 1 and (self.best_of > 1 or not self.prompts_file):
            raise UserError("--num_samples needs --prompts_file, and does not go with --best_of.")
        if self.best_of * self.written > 1 and (self.temperature == 0 or self.top_k == 1):
            raise UserError(
                "greedy samples are all the same, so one is enough. "
                "Keep --temperature above 0, and drop --top_k 1."
            )


class Printer:
    """Streams text, but holds back a tail that may be part of a stop string or a character."""

    def __init__(self, stops: list[str]) -> None:
        self.held, self.shown = max(map(len, stops), default=0), 0

    def __call__(self, text: str, final: bool = False) -> None:
        complete = (
            text if final else text[: max(len(text) - self.held, 0)].rstrip().rstrip("\ufffd")
        )
        print(complete[self.shown :], end="\n" if final else "", flush=True)
        self.shown = max(self.shown, len(complete))


def main(args: Args) -> list[Sample]:
    args = resolve(args)  # a frozen copy, with every default filled in
    encoder = prompt_encoder(args)
    tokenizer = encoder.chat.tokenizer
    prompts = []
    if args.prompts_file:
        prompts = prompts_to_sample(args.prompts_file, encoder, args)
    check_reward(args, lambda: prompts)
    reward = Reward(args, tokenizer=tokenizer)
    policy = load_policy(args, tokenizer)
    steer = None
    if heads := load_ilql_heads(policy, args, required=bool(args.decode_beta)):
        steer = partial(heads.steer, beta=1.0 if args.decode_beta is None else args.decode_beta)
    end_ids = encoder.end_ids(chat=encoder.wrap_strings)
    sampling = sampling_of(args, stop_at(policy.net, end_ids))

    def complete(
        batch: list[Prompt], first: int, on_text: Callable[[str], None] | None = None
    ) -> list[Sample]:
        """For each prompt, `num_samples` scored samples, or the best of `best_of`."""
        n, size = args.best_of * args.written, args.sampling_batch_size
        repeated = [prompt for prompt in batch for _ in range(n)]
        draws = [[], *([k] for k in range(1, n))]  # the first is the sample that n = 1 gives
        seeds = [[args.seed, 0, first + i, *draw] for i in range(len(batch)) for draw in draws]
        options: Any = {"steer": steer, "on_text": on_text, "batch_size": size}
        write = partial(generate, policy, tokenizer, sampling=sampling, **options)
        samples = converse(args, encoder.chat, repeated, seeds, write)
        for sample, score in zip(samples, reward(samples), strict=True):
            sample.reward = score
        return [max(g, key=lambda sample: sample.reward) for g in groups(samples, args.best_of)]

    if prompts:
        samples = write_completions(args, prompts, complete)
        report_reward(samples, args)
        if details := conversation_details(samples):
            notice(", ".join(f"{name} {x:.3g}" for name, x in details.items()))
        return samples
    system = [{"role": "system", "content": args.system}] if args.system else []
    turns, samples = list(system), []
    if args.prompt is None:
        notice("type a message and Enter; /new forgets the conversation, and Ctrl-D ends it")
    for number, line in enumerate(typed_lines() if args.prompt is None else [args.prompt]):
        if line == "/new" or not encoder.wrap_strings:  # without a template there is no history
            turns = list(system)
        if line != "/new":
            turns.append({"role": "user", "content": line})
            printer = Printer(args.stop_sequences)
            # The best of several, or a whole conversation, is known only at the end.
            stream = printer if args.best_of == 1 and not args.reply_fn else None
            [sample] = complete([prompt_from_turns(turns, encoder)], number, stream)
            printer(sample.text, final=True)
            report_reward([sample], args)
            turns += [turn | {"content": turn["content"].strip()} for turn in sample.transcript]
            samples.append(sample)
    return samples


def groups(items: list[Any], size: int) -> list[list[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def typed_lines() -> Iterator[str]:
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if line.strip():
            yield line


def write_completions(
    args: Args, prompts: list[Prompt], complete: Callable[..., list[Sample]]
) -> list[Sample]:
    # Several batches at a time, so that a waiting prompt can take a finished sample's slot.
    size = math.ceil((8 * args.sampling_batch_size or 1024) / (args.best_of * args.written))
    if path := args.output_file:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
    samples: list[Sample] = []
    keys = variants(prompts, [prompt.turns[-1]["content"] for prompt in prompts])
    with open(path, "w", encoding="utf-8") if path else nullcontext(sys.stdout) as file:
        for start in tqdm(range(0, len(prompts), size), unit="chunk", disable=not path):
            for s in complete(prompts[start : start + size], start):
                row = {"prompt": s.prompt.turns[-1]["content"], "completion": s.completion.text}
                row |= keys[len(samples) // args.written]
                row |= {"transcript": s.transcript, "ended_by": s.ended_by} if s.ended_by else {}
                row |= {"reward": s.reward} if args.has_reward else {}
                row |= {"reward_parts": s.reward_parts} if s.reward_parts else {}
                row |= {"reward_gaps": s.reward_gaps} if s.reward_gaps else {}
                if args.num_samples:
                    row["row"] = len(samples) // args.written + 1
                    row["ended"] = s.completion.ended
                    row["columns"] = s.prompt.own_columns | s.prompt.columns
                print(json.dumps(row, ensure_ascii=False, default=str), file=file, flush=True)
                samples.append(s)
    return samples


def report_reward(samples: list[Sample], args: Args) -> None:
    if not args.has_reward:
        return
    summary = reward_summary(samples, [sample.reward for sample in samples])
    text = f"reward {summary['reward']:.4g}"
    if len(samples) > 1:
        text += f" ± {summary['reward_stderr']:.2g} (standard error) over {len(samples)} answers"
    if args.best_of > 1:
        text += f", best of {args.best_of}"
    text += "".join(f"; {name} {x:.4g}" for name, x in summary.items() if "/" in name)
    if (n := args.written) > 1 and all(sample.reward in (0, 1) for sample in samples):
        by_prompt = groups(samples, n)
        for k in sorted({n, *(2**i for i in range(n.bit_length()))}):
            chances = [pass_at_k(n, sum(s.reward == 1 for s in group), k) for group in by_prompt]
            error = standard_error(chances, [group[0].prompt for group in by_prompt])
            text += f"\npass@{k} {sum(chances) / len(chances):.3f} ± {error:.3f}"
    print(text, file=sys.stdout if args.output_file else sys.stderr)  # apart from printed answers


if __name__ == "__main__":
    launch(main, Args)
