"""Generate from any model, output folder, checkpoint or adapter, as it was trained to be prompted.

    python sample.py --model_name_or_path FOLDER                        # chat in the terminal
    python sample.py --model_name_or_path FOLDER --prompt "Name a bird."
    python sample.py --model_name_or_path FOLDER --prompts_file IN.jsonl --output_file OUT.jsonl

An ILQL result is steered by its heads, as strongly as --decode_beta says.
"""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tqdm import tqdm

from rlhf.data import Prompt
from rlhf.data.prompts import prompt_encoder, prompt_from_turns, read_prompts
from rlhf.flags import flag
from rlhf.flags.groups import ModelFlags, SamplingFlags
from rlhf.generate import generate
from rlhf.messages import UserError, notice
from rlhf.pretrained import load_ilql_heads, load_policy
from rlhf.pretrained.save import stop_at
from rlhf.run import launch
from rlhf.run.sampler import sampling_of


@dataclass
class Args(SamplingFlags, ModelFlags):
    """what to sample from"""

    prompt: str | None = flag(None, "one prompt")
    prompts_file: str | None = flag(None, "a file of prompts, in any layout", path=True)
    output_file: str | None = flag(None, "JSON Lines of prompt and completion; if unset, printed")
    system: str | None = flag(None, "a system turn for --prompt or the chat")
    decode_beta: float | None = flag(None, "ILQL's steering; if unset, 1 for an ILQL result")

    max_length: int | None = None

    def check(self) -> None:
        super().check()
        self.exclusive("prompt", "prompts_file")
        if self.output_file and not self.prompts_file:
            raise UserError("--output_file needs --prompts_file. Add it, or drop this.")
        if self.output_file and Path(self.output_file).exists():
            raise UserError(f"{self.output_file} exists. Remove it, or give another --output_file.")


class Printer:
    """Prints a growing text, but not an end that may be part of a stop string or of a character."""

    def __init__(self, stops: list[str]) -> None:
        self.held, self.shown = max(map(len, stops), default=0), 0

    def __call__(self, text: str, final: bool = False) -> None:
        settled = text if final else text[: max(len(text) - self.held, 0)].rstrip().rstrip("\ufffd")
        print(settled[self.shown :], end="\n" if final else "", flush=True)
        self.shown = max(self.shown, len(settled))


def main(args: Args) -> None:
    encoder = prompt_encoder(args)
    tokenizer = encoder.chat.tokenizer
    prompts = []
    if args.prompts_file:
        prompts = read_prompts(args.prompts_file, encoder, args.rename_columns, args.encoding)
    policy = load_policy(args, tokenizer)
    steer = None
    if heads := load_ilql_heads(policy, args, required=bool(args.decode_beta)):
        steer = partial(heads.steer, beta=1.0 if args.decode_beta is None else args.decode_beta)
    end_ids = encoder.end_ids(chat=encoder.wrap_strings)
    sampling = sampling_of(args, stop_at(policy.net, end_ids))

    def complete(
        batch: list[Prompt], first: int, on_text: Callable[[str], None] | None = None
    ) -> list[str]:
        ids, seeds = [p.ids for p in batch], [[args.seed, 0, first + i] for i in range(len(batch))]
        size = args.sampling_batch_size
        completions = generate(policy, tokenizer, ids, seeds, sampling, steer, on_text, size)
        return [completion.text for completion in completions]

    if prompts:
        write_completions(args, prompts, complete)
        return
    system = [{"role": "system", "content": args.system}] if args.system else []
    turns = list(system)
    if args.prompt is None:
        notice("type a message and Enter; /new forgets the conversation, and Ctrl-D ends it")
    for number, line in enumerate(typed_lines() if args.prompt is None else [args.prompt]):
        if line == "/new" or not encoder.wrap_strings:  # without a template there is no history
            turns = list(system)
        if line != "/new":
            turns.append({"role": "user", "content": line})
            printer = Printer(args.stop_sequences)
            [text] = complete([prompt_from_turns(turns, encoder)], number, printer)
            printer(text, final=True)
            turns.append({"role": "assistant", "content": text.strip()})


def typed_lines() -> Iterator[str]:
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if line.strip():
            yield line


def write_completions(
    args: Args, prompts: list[Prompt], complete: Callable[..., list[str]]
) -> None:
    # Several batches at a time, so that a finished sample's place goes to a waiting prompt.
    path, size = args.output_file, 8 * args.sampling_batch_size
    if path:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
    with open(path, "w", encoding="utf-8") if path else nullcontext(sys.stdout) as file:
        for start in tqdm(range(0, len(prompts), size), unit="chunk", disable=not path):
            batch = prompts[start : start + size]
            for prompt, text in zip(batch, complete(batch, start), strict=True):
                row = {"prompt": prompt.turns[-1]["content"], "completion": text}
                print(json.dumps(row, ensure_ascii=False), file=file, flush=True)


if __name__ == "__main__":
    launch(main, Args)
