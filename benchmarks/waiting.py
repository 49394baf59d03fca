"""Two other waits: a whole sample.py process, and a long conversation against a short one."""

import argparse
import sys
from functools import partial

import sample
from benchmarks import common
from benchmarks.common import CHAT_MODEL
from rlhf.fast.process import tune_process

PROMPT = "Tell a long story about a bird."
GENERATE = f"""
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained("{CHAT_MODEL}")
net = AutoModelForCausalLM.from_pretrained("{CHAT_MODEL}", dtype="{common.DTYPE}")
chat = [dict(role="user", content="{PROMPT}")]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(net.generate(**inputs, max_new_tokens=32, do_sample=True, top_k=0)[0]))
"""


def converse(turns: int) -> None:
    """Each of the model's turns ends at its first space, and gets a reply."""
    flags = sample.Args(model_name_or_path=CHAT_MODEL, prompt=PROMPT, stop_sequences=[" "])
    flags.reply_fn, flags.max_turns = lambda messages: "Go on.", turns
    [result] = sample.main(flags)
    assert len(result.completions) == turns


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    tune_process()
    flags = common.words(model_name=CHAT_MODEL, prompt=PROMPT, max_new_tokens=32)
    processes = {
        "sample.py, 32 tokens": partial(common.execute, [sys.executable, "sample.py", *flags]),
        "a script that calls generate": partial(common.execute, [sys.executable, "-c", GENERATE]),
    }
    seconds = common.race(dict(processes), repeats=3, warm_up=False)
    converse(1)
    talks = {f"a conversation of {n} turns, with loading": partial(converse, n) for n in (1, 8, 80)}
    seconds |= common.race(dict(talks), repeats=1, warm_up=False)
    common.table(["", "seconds"], list(map(list, seconds.items())))


if __name__ == "__main__":
    main()
