"""Every script, and sample.py, puts a string prompt to a model in the same way."""

import datetime

import pytest

from rlhf.data import settings
from tests import running, tiny
from tests.data.helpers import like, shown, template

DATED = "{{ strftime_now('%d') }}" + template("plain")


def chat_model(folder, source):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.chat_template = source
    return tiny.save(folder, tok=tokenizer)


def prompt_for(model, text="the cat"):
    words = ["--model_name", model, "--prompt", text, "--max_new_tokens", 1]
    return running.call("sample", words)[0].prompt.text


@pytest.mark.parametrize("script", ["sft", "orpo", "ilql", "ppo", "grpo", "dpo"])
def test_a_chat_model_gets_string_prompts_through_its_template(train, tmp_path, script):
    model = chat_model(tmp_path / "chat", template("plain"))
    folder = train(script, model=model, max_steps=1)
    assert prompt_for(folder) == prompt_for(model) == "user: the catassistant: "
    assert all(s["prompt"].startswith("user: ") for s in running.read_log(folder, "samples"))


def test_a_model_trained_without_its_template_is_prompted_and_trained_without_it(train, tmp_path):
    bare = train(
        "sft", model=chat_model(tmp_path / "chat", template("plain")), template_name="none"
    )
    assert prompt_for(bare) == prompt_for(train("ppo", model=bare)) == "the cat"


@pytest.mark.parametrize("as_turn", [False, True])
def test_a_prompt_that_holds_the_templates_markers_is_not_wrapped_again(as_turn):
    encoder, text = like("plain"), "<|im_start|>user: a<|im_end|><|im_start|>assistant: <think>"
    encoder.wrap_strings = True
    row = {"prompt": [{"role": "user", "content": text}] if as_turn else text, "completion": "b"}
    assert shown(encoder, row, "prompts") == [text]
    assert shown(encoder, row) == [f"{text}⟦b<|im_end|>⟧"]


def test_a_template_that_writes_the_date_resumes_on_another_day(train, tmp_path, monkeypatch):
    model = chat_model(tmp_path / "chat", DATED)
    whole = train("sft", model=model, max_steps=4)
    half = train("sft", model=model, max_steps=2, save_steps=2)

    class Later(datetime.date):
        @classmethod
        def today(cls):
            return super().today() + datetime.timedelta(days=1)

    monkeypatch.setattr(settings.datetime, "date", Later)
    train("sft", half, model=model, max_steps=4, resume=True)
    assert running.steps(half)[-1]["loss"] == running.steps(whole)[-1]["loss"]
    assert running.steps(train("sft", model=model))[0]["loss"] != running.steps(half)[0]["loss"]
