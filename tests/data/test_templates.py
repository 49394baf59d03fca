from pathlib import Path

import pytest

from rlhf.data.layouts import Skip
from rlhf.data.templates import Template
from rlhf.messages import UserError
from tests import templates as sweep
from tests import tiny
from tests.data.helpers import chat, encoder, like, record, shown, template, with_template

PREAMBLE = "Below is an instruction that describes a task%s. Write a response that appropriately completes the request.\n\n"  # noqa: E501
TURNS = "{%% for m in messages %%}%s[{{ m.role }}]%s</s>{%% endfor %%}{%% if add_generation_prompt %%}[assistant]%s{%% endif %%}"  # noqa: E501
TEMPLATES = sorted(Path(__file__).parent.glob("templates/*.jinja"))
TOOL_ROW = {
    "tools": '[{"name": "add"}]',
    "conversations": [
        {"from": "human", "value": "1+1?"},
        {"from": "function_call", "value": '{"name": "add", "arguments": {"a": 1}}'},
        {"from": "observation", "value": "2"},
        {"from": "gpt", "value": "Two."},
    ],
}


@pytest.mark.parametrize(
    "name, want",
    [
        ("vicuna", "S</s>USER: a ASSISTANT:⟦ b</s>⟧USER: c ASSISTANT:⟦ d</s>⟧"),
        ("hh", "S\n\nHuman: a\n\nAssistant:⟦ b⟧\n\nHuman: c\n\nAssistant:⟦ d</s>⟧"),
        (
            "zephyr",
            "<|system|>\nS</s>\n<|user|>\na</s>\n<|assistant|>\n⟦b</s>⟧\n"
            "<|user|>\nc</s>\n<|assistant|>\n⟦d</s>⟧",
        ),
        (
            "chatml",
            "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\na<|im_end|>\n"
            "<|im_start|>assistant\n⟦b<|im_end|>⟧\n<|im_start|>user\nc<|im_end|>\n"
            "<|im_start|>assistant\n⟦d<|im_end|>⟧",
        ),
        (
            "alpaca",
            "S\n\n### Instruction:\na\n\n### Response:\n⟦b</s>⟧"
            "\n\n### Instruction:\nc\n\n### Response:\n⟦d</s>⟧",
        ),
    ],
)
def test_named_templates(name, want):
    assert shown(encoder(name), {"messages": chat("a", "b", "c", "d", system="S")}) == [want]


def test_default_preambles():
    row, alpaca = {"instruction": "I", "output": "O"}, encoder(native="alpaca")
    assert shown(alpaca, row) == [PREAMBLE % "" + "### Instruction:\nI\n\n### Response:\n⟦O</s>⟧"]
    assert shown(alpaca, row | {"input": "X"}) == [
        PREAMBLE % ", paired with an input that provides further context"
        + "### Instruction:\nI\n\n### Input:\nX\n\n### Response:\n⟦O</s>⟧"
    ]
    assert shown(encoder("vicuna"), row | {"input": "X"}) == [
        "A chat between a curious user and an artificial intelligence assistant. The assistant "
        "gives helpful, detailed, and polite answers to the user's questions.</s>"
        "USER: I\n\nX ASSISTANT:⟦ O</s>⟧"
    ]


def test_text_is_never_evaluated():
    text = "{{ 7 * 7 }} {% raw %} {answer} %s"
    [got] = shown(encoder("hh"), {"prompt": text, "completion": text})
    assert got == f"\n\nHuman: {text}\n\nAssistant:⟦ {text}</s>⟧"


def test_unusual_turn_orders_are_used():
    turns = [*chat("a"), *chat("b", "c", "dangling")]
    assert shown(encoder("hh"), {"messages": turns}) == [
        "\n\nHuman: a\n\nHuman: b\n\nAssistant:⟦ c</s>⟧"
    ]
    assert len(shown(encoder("hh"), {"messages": turns}, "prompts")) == 2


@pytest.mark.parametrize(
    "guard",
    [
        "{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}",
        "{% if m.role == 'system' %}{% continue %}{% endif %}",
    ],
)
def test_a_system_turn_that_the_template_cannot_hold_joins_the_user_turn(guard):
    enc = with_template(TURNS % (guard, "{{ m.content }}", ""))
    assert shown(enc, {"messages": chat("a", "b", system="S")}) == [
        "[user]S\n\na</s>[assistant]⟦b</s>⟧"
    ]


def test_each_answer_follows_what_it_would_at_inference_when_reasoning_is_dropped():
    body = "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
    row = {"messages": chat("a", "<think>x</think>b", "c", "<think>y</think>d")}
    assert shown(with_template(TURNS % ("", body, "")), row) == [
        "[user]a</s>[assistant]⟦<think>x</think>b</s>⟧",
        "[user]a</s>[assistant]b</s>[user]c</s>[assistant]⟦<think>y</think>d</s>⟧",
    ]


def test_an_answer_without_reasoning_closes_the_thought_that_the_prompt_opens():
    enc = with_template(TURNS % ("", "{{ m.content }}", "<think>"))
    assert shown(enc, {"messages": chat("a", "<think>x")}) == [
        "[user]a</s>[assistant]<think>⟦x</s>⟧"
    ]
    assert shown(enc, {"messages": chat("a", "no thought")}) == [
        "[user]a</s>[assistant]<think>⟦</think>no thought</s>⟧"
    ]


def test_tools_as_text():
    assert shown(encoder("hh"), TOOL_ROW) == [
        'You can call these tools:\n[{"name": "add"}]\n\nHuman: 1+1?\n\nAssistant:'
        '⟦ {"name": "add", "arguments": {"a": 1}}⟧\n\nHuman: 2\n\nAssistant:⟦ Two.</s>⟧'
    ]


def test_tools_in_the_templates_own_form():
    offer = "{% for t in tools or [] %}<{{ t.function.name }}>{% endfor %}"
    body = "{{ m.content }}"
    body += "{% for c in m.tool_calls or [] %}call({{ c.function.arguments.a }}){% endfor %}"
    assert shown(with_template(offer + TURNS % ("", body, "")), TOOL_ROW) == [
        "<add>[user]1+1?</s>[assistant]⟦call(1)</s>⟧[tool]2</s>[assistant]⟦Two.</s>⟧"
    ]


def test_a_jinja_file(tmp_path):
    path = tmp_path / "t.jinja"
    path.write_text("{% for m in messages %}{{ m.content }}|{% endfor %}", encoding="utf-8")
    assert shown(encoder(str(path)), {"prompt": "a", "completion": "b"}) == ["a|⟦b|</s>⟧"]
    path.write_text("{% for %}", encoding="utf-8")
    with pytest.raises(UserError, match="line 1 of the template"):
        encoder(str(path))
    with pytest.raises(UserError, match="unknown template vicunna.*vicuna"):
        encoder("vicunna")


@pytest.mark.parametrize("has_bos", [True, False])
@pytest.mark.parametrize("row", [{"messages": chat("a", "b")}, {"prompt": "a", "completion": "b"}])
def test_there_is_at_most_one_bos(has_bos, row):
    own = with_template(
        "{{ bos_token }}" + TURNS % ("", "{{ m.content }}", ""), tiny.tokenizer(bos=has_bos)
    )
    for enc in (own, encoder("zephyr", tiny.tokenizer(bos=has_bos))):
        for kind in ("answers", "prompts"):
            [text] = shown(enc, row, kind)
            assert text.count("<s>") == text.startswith("<s>") == has_bos


@pytest.mark.parametrize("kind", sweep.ROWS)
@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_every_kind_of_row_under_every_kind_of_template(path, kind):
    keeps_reasoning = (
        "thinks_and_calls",
        "channels",
        "half_thought",
        "opens_thought",
        "takes_parts",
    )
    is_lost = kind == "reasoning in a key" and path.stem not in keeps_reasoning
    assert sweep.verdict(template(path.stem), *sweep.ROWS[kind]) == sweep.VERDICTS[is_lost]


@pytest.mark.parametrize(
    "method, fault",
    [
        ("split", lambda pair: (pair[0] + " ", pair[1])),
        ("split", lambda pair: (pair[0], pair[1].removesuffix("<|im_end|>"))),
        ("split", lambda pair: (pair[0], pair[1].replace("SAY", ""))),
        ("left_out", lambda notes: set()),
    ],
)
def test_the_sweep_finds_faults(monkeypatch, method, fault):
    right = getattr(Template, method)
    monkeypatch.setattr(Template, method, lambda *args: fault(right(*args)))
    assert sweep.verdict(template("plain"), *sweep.ROWS["reasoning in a key"]) == "wrong"


@pytest.mark.parametrize(
    "name, answer, want",
    [
        ("opens_thought", {}, "<think>⟦</think>b</s>⟧"),
        ("opens_thought", {"reasoning": "r"}, "<think>⟦r</think>b</s>⟧"),
        ("opens_thought", {"content": "r</think> b"}, "<think>⟦r</think> b</s>⟧"),
        ("half_thought", {}, "<|mind|>⟦<|speak|>b</s>⟧"),
        ("half_thought", {"thinking": "r"}, "<|mind|>⟦r<|speak|>b</s>⟧"),
        ("half_thought", {"content": "<think>r</think>b"}, "<|mind|>⟦r<|speak|>b</s>⟧"),
        ("closes_thought", {}, "<|mind|><|speak|>⟦b<|done|>⟧"),
        ("thinks_and_calls", {"content": "<think>r</think>b"}, ": ⟦<think>r</think>b<|im_end|>⟧"),
        ("takes_parts", {"reasoning": "r"}, "<|assistant|>⟦r<|part|>b<|part|><|done|>⟧"),
    ],
)
def test_an_answer_continues_the_generation_prompt(name, answer, want):
    question, plain = chat("a", "b")
    [text] = shown(like(name), {"messages": [question, plain | answer]})
    assert text.endswith(want)


@pytest.mark.parametrize(
    "name, prefill, want",
    [
        ("opens_thought", "So ", "<think></think>So "),
        ("opens_thought", "<think>Let me", "<think>Let me"),
        ("thinks_and_calls", "<think>Let me", "assistant: <think>Let me"),
    ],
)
def test_sampling_goes_on_from_a_prefill(name, prefill, want):
    enc = like(name)
    prompt = enc.as_prompt(enc.last_prompt(record({"prompt": chat("a", prefill)})))
    assert prompt.text.endswith(want) and (prompt.prefill, prompt.reference) == (prefill, None)


def test_ids_that_a_template_refuses_are_replaced_and_results_keep_their_calls():
    calls = [{"id": f"call_{name}_long", "name": name} for name in "fg"]
    results = [{"role": "tool", "tool_call_id": f"call_{n}_long", "content": n} for n in "gf"]
    messages = [*chat("a"), {"role": "assistant", "tool_calls": calls}, *results, chat("", "b")[1]]
    [text] = shown(like("checks_ids"), {"messages": messages})
    assert '[CALL]call00002 {"name": "g"' in text and "call00002 g[/DONE][DONE]call00001 f" in text
    with pytest.raises(Skip, match="only one tool call"):
        shown(like("channels"), {"messages": messages})


def test_a_later_system_turn_stays_where_it_is_if_the_template_has_room():
    row = {"messages": chat("a", "b") + chat("c", "d", system="S")}
    assert "<|im_start|>system: S<|im_end|><|im_start|>user: c" in shown(like("plain"), row)[-1]
    assert "<|start|>user: S\n\nc<|end|>" in shown(like("channels"), row)[-1]


def test_a_message_key_is_named_unless_the_template_shows_it():
    row = record({"messages": [{"role": "user", "content": "a", "name": "Ann"}, chat("", "b")[1]]})
    assert not with_template(TURNS % ("{{ m.name }}", "{{ m.content }}", "")).answers(row)[0].notes
    [note] = like("plain").answers(row)[0].notes
    assert "message key name" in note


def test_a_call_that_the_template_leaves_out_is_counted():
    offer = "{{ tools | tojson }}"
    enc = with_template(offer + TURNS % ("", "{{ m.content or m.tool_calls | tojson }}", ""))
    call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"city": "Oslo"}}]}
    for text, n_notes in [("", 0), ("I will look.", 1)]:
        row = {"messages": [*chat("a"), call | {"content": text}], "tools": [{"name": "f"}]}
        notes = enc.answers(record(row))[0].notes
        assert len(notes) == n_notes and all("tool call" in note for note in notes)
