from pathlib import Path

from rlhf.data.columns import Columns
from rlhf.data.layouts import recognise
from rlhf.data.setup import make_encoder
from rlhf.data.store import marked
from tests import tiny
from tests.templates import tokenizer_for


def chat(*contents, system=None):
    turns = [{"role": ("user", "assistant")[i % 2], "content": c} for i, c in enumerate(contents)]
    return ([{"role": "system", "content": system}] if system else []) + turns


def record(row):
    return recognise(Columns({}).rename(row))


def encoder(template="auto", tok=None, max_length=2048, max_prompt_length=None, native=None):
    lengths = (max_length, max_prompt_length or max_length // 2)
    return make_encoder(tok or tiny.tokenizer(), template, native, *lengths)


def with_template(source, tok=None):
    tok = tok or tiny.tokenizer()
    tok.chat_template = source
    return encoder(tok=tok)


def shown(enc, row, kind="answers"):
    """The text of each sequence that the row gives, with trained spans marked."""
    items = getattr(enc, kind)(record(row))
    return [marked(s, enc.chat.tokenizer) for item in items for s in item.example.sequences]


def template(name):
    return (Path(__file__).parent / f"templates/{name}.jinja").read_text(encoding="utf-8")


def like(name, **lengths):
    """An encoder with one of `templates/`, whose markers are special tokens."""
    return encoder(tok=tokenizer_for(template(name)), **lengths)
