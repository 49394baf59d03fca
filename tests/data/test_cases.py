"""Reported inputs, each from its file to the preview and the report, as a user would see them."""

import re
from pathlib import Path

import pytest

from rlhf.data import load_data
from rlhf.flags import GenerativeFlags, parse
from rlhf.messages import UserError
from tests import tiny
from tests.data.helpers import template
from tests.templates import tokenizer_for

CASES = Path(__file__).parent / "cases"
ASKED = "<|im_start|>user: %s<|im_end|><|im_start|>assistant: "
SUM, RAIN, BRIEF = (
    ASKED % "2+2?",
    ASKED % "Rain in Oslo?",
    "<|im_start|>system: Be brief.<|im_end|>",
)
AGAIN = SUM + "WRONG<|im_end|>" + ASKED % "Again." + "⟦4<|im_end|>⟧"
FOUR, FIVE = "⟦4<|im_end|>⟧", "⟦5<|im_end|>⟧"
OSLO = '{"name": "weather", "arguments": {"city": "Oslo"}}'
WEATHER = (
    'You can call these tools:\n[{"type": "function", "function": {"name": "weather", '
    '"description": "d", "parameters": {"type": "object", "properties": {"city": {"type": '
    '"string"}}}}}]'
)
OFFER = f"<|im_start|>system: {WEATHER}<|im_end|>"
DOUBLED = BRIEF + ASKED % "Pick a number." + "3<|im_end|>" + ASKED % "Double it."
THOUGHT = "user: 2+2?</s>assistant: <think>⟦\n%s\n</think>\n\n4</s>⟧"
TO_CALL = "<|start|>tool: weather d<|end|><|start|>user: Rain in Oslo?<|end|><|start|>assistant"
CALLED = ' to weather: {"city": "Oslo"}<|call|>'
HI = "<|start|>user: Hi<|end|><|start|>assistant"
NO_REASONING = "1 with an unused part, first row 1 .*: the template has no place for .* reasoning"


@pytest.fixture
def flags(tmp_path):
    def make(case, name, *words):
        tok = tokenizer_for(template(name))
        tiny.model("gpt2", len(tok)).config.save_pretrained(tmp_path)
        tok.save_pretrained(tmp_path)
        [path] = CASES.glob(f"{case}.*")
        words = ["--model_name", tmp_path, "--train_file", path, *words]
        return parse(GenerativeFlags, list(map(str, words)))

    return make


@pytest.fixture
def preview(flags, capsys):
    def run(case, kind, name, *words):
        with pytest.raises(SystemExit):
            load_data(flags(case, name, "--preview", 7, *words), kind)
        out, err = capsys.readouterr()
        examples, report = out.split("\nrows: ")
        return re.split(r"\n?--- example .*\n", examples)[1:], f"rows: {report}{err}"

    return run


# fmt: off
@pytest.mark.parametrize("case, kind, name, want", [
    ("prompt_history", "answers", "plain", [AGAIN]),
    ("prefill", "answers", "plain", [SUM + "The sum is⟦ 4.<|im_end|>⟧"]),
    ("loss_flags", "answers", "plain", [AGAIN] * 7),
    ("double_encoded", "answers", "thinks_and_calls",
     [RAIN + '⟦weather({"city": "Oslo"})<|im_end|>⟧']),
    ("pair_prompt_lost", "pairs", "plain",
     [DOUBLED + "⟦6<|im_end|>⟧", DOUBLED + "⟦7<|im_end|>⟧",
      BRIEF + SUM + FOUR, BRIEF + SUM + FIVE]),
    ("dolly_context", "answers", "plain",
     [ASKED % "What colour is the door?\n\nThe door is green." + "⟦Green.<|im_end|>⟧"]),
    ("message_without_content", "prompts", "plain", [f"⟦{SUM}⟧", f"⟦{ASKED % '3+3?'}⟧"]),
    *[("tool_pair", kind, "plain",
       [f"{OFFER}{RAIN}⟦{OSLO}<|im_end|>⟧", f"{OFFER}{RAIN}⟦No idea.<|im_end|>⟧"])
      for kind in ("pairs", "reward_pairs")],
    ("reasoning", "answers", "thinks_and_calls",
     [SUM + "⟦<think>Two and two.</think>4<|im_end|>⟧"]),
    ("thinking", "answers", "thinks_and_calls", [SUM + "⟦<think>Sum</think>4<|im_end|>⟧"]),
    ("template_kwargs", "prompts", "thinks_and_calls", [f"⟦{SUM}<think></think>⟧"]),
    ("inline_think", "answers", "opens_thought", [THOUGHT % "Two and two."]),
    *[("think_pair", kind, "opens_thought", [THOUGHT % "Sound.", THOUGHT % "Unsound."])
      for kind in ("pairs", "reward_pairs")],
    ("two_answers", "answers", "next_role_ends",
     ["<|im_start|>user: Hi<|im_start|>assistant:⟦ Hello there</s>⟧",
      "<|im_start|>user: Hi<|im_start|>assistant: Hello there"
      "<|im_start|>user: Bye<|im_start|>assistant:⟦ See you</s>⟧"]),
    ("two_answers", "answers", "channels",
     [HI + "⟦: Hello there<|return|>⟧",
      HI + ": Hello there<|end|><|start|>user: Bye<|end|><|start|>assistant⟦: See you<|return|>⟧"]),
    ("call_last", "answers", "channels", [f"{TO_CALL}⟦{CALLED}⟧"]),
    ("text_then_call", "answers", "channels",
     [f"{TO_CALL}⟦ notes: I will look.<|end|><|start|>assistant{CALLED}⟧"
      "<|start|>tool: dry<|end|><|start|>assistant⟦: No.<|return|>⟧"]),
    ("second_system", "answers", "channels",
     ["<|start|>system: Be brief.\n\nAnswer in French.<|end|>"
      "<|start|>user: 2+2?<|end|><|start|>assistant⟦: Quatre.<|return|>⟧"]),
    ("system_chat", "answers", "system_on_last", ["Q: Be brief. 2+2? A:⟦ 4</s>⟧"]),
    ("system_pair", "reward_pairs", "system_on_last",
     ["Q: Be brief. 2+2? A:⟦ 4</s>⟧", "Q: Be brief. 2+2? A:⟦ 5</s>⟧"]),
    ("sharegpt_call_no_id", "answers", "checks_ids",
     [f"[TOOL]weather d[INST]Rain in Oslo?[/INST]⟦[CALL]call00001 {OSLO}</s>⟧"
      "[DONE]call00001 dry[/DONE]⟦No.</s>⟧"]),
    ("sharegpt_call_no_id", "answers", "lists_tools",
     [f"<|im_start|>tools: weather d<|im_end|>{RAIN}⟦{OSLO}<|im_end|>⟧"
      "<|im_start|>tool: dry<|im_end|><|im_start|>assistant: ⟦No.<|im_end|>⟧"]),
    ("parallel_calls", "answers", "alternates",
     [f"<|turn|>user: {WEATHER}\n\nRain in Oslo or Bern?<|done|><|turn|>assistant: "
      f"⟦{OSLO}\n{OSLO.replace('Oslo', 'Bern')}<|done|>⟧"
      "<|turn|>user: dry\n\nwet<|done|><|turn|>assistant: ⟦In Bern.<|done|>⟧"]),
    ("openai_dpo", "pairs", "plain", [SUM + FOUR, SUM + FIVE]),
    ("value_parts", "answers", "plain", [SUM + FOUR]),
    ("swift_tool_call", "answers", "plain",
     [f"{RAIN}⟦{OSLO}<|im_end|>⟧{ASKED % 'dry'}⟦No.<|im_end|>⟧"]),
    ("swift_pair", "pairs", "plain", [SUM + FOUR, SUM + FIVE]),
])
def test_all_of_the_row_is_used(preview, case, kind, name, want):
    examples, report = preview(case, kind, name)
    assert examples == want
    assert re.fullmatch(r"rows: read (\d), used \1, cut 0, skipped 0\nexamples: .*\n", report)


@pytest.mark.parametrize("case, kind, words, want, reported", [
    ("prefill", "prompts", [], [f"⟦{SUM}The sum is⟧"], "the column completion. --reward_fn"),
    ("fewshot_prompt", "prompts", [], [f"⟦{ASKED % '1+1?'}2<|im_end|>{ASKED % '3+4?'}⟧"],
     "the column ground_truth. --reward_fn"),
    ("kto_label", "answers", [], [SUM + FOUR], "1 skipped, first row 1 .*: its label column"),
    ("reply_tree", "answers", [], ["W⟦hat is a tarn?</s>⟧"], "the column replies"),
    ("reasoning", "answers", [], [SUM + FOUR], NO_REASONING),
    ("thinking", "answers", [], [SUM + FOUR], NO_REASONING),
    ("images_column", "answers", [],
     [ASKED % "<image>What colour is this door?" + "⟦Green.<|im_end|>⟧"],
     "1 with an unused part, first row 1 .*: the column images. .*--rename_columns images="),
    ("margin", "reward_pairs", [], [SUM + FOUR, SUM + FIVE], "the column margin"),
    ("template_kwargs", "prompts", [], [f"⟦{SUM}⟧"], "does not read enable_thinking"),
    ("openai_dpo", "prompts", [], [f"⟦{SUM}⟧"], "the column preferred_output"),
    ("swift_pair", "answers", [], [SUM + FOUR], "the column rejected_response"),
    ("special_tags", "prompts", ["--template_name", "none"], ["⟦2+2? ⟧"], "used 1"),
    ("special_tags", "prompts", [], [f"⟦{ASKED % '2+2? '}⟧"], "used 1"),
    ("cut_loses_system", "prompts", ["--max_prompt_length", 55],
     [f"⟦<|im_start|>system: Answer in French.<|im_end|>{ASKED % 'ten Why?'}⟧"],
     "cut 1(?s:.*)notice: most rows are cut: 1 of 1 .*--max_prompt_length 55"),
    ("polish_windows", "prompts", ["--encoding", "cp1250"],
     [f"⟦{ASKED % text}⟧" for text in ("Jak się masz?", "Gdzie usiąść?")], "used 2"),
])
def test_the_report_says_what_is_not(preview, case, kind, words, want, reported):
    examples, report = preview(case, kind, "plain", *words)
    assert examples == want and re.search(reported, report)
# fmt: on


def test_the_nulls_that_arrow_adds_are_not_trained(preview):
    pytest.importorskip("pyarrow")
    examples, _ = preview("arrow_nulls", "answers", "thinks_and_calls")
    assert examples[0].endswith(RAIN + '⟦weather({"city": "Oslo"})<|im_end|>⟧')
    assert "null" not in "".join(examples)


@pytest.mark.parametrize(
    "case, kind, length, reason",
    [
        *[
            ("same_after_cut", k, 8, "same after the cut")
            for k in ("reward_pairs", "pairs", "rewarded")
        ],
        ("cut_loses_tools", "answers", 200, "tools and role headers leave no room"),
    ],
)
def test_a_row_that_a_cut_would_spoil_is_skipped(flags, case, kind, length, reason):
    bare = ["--template_name", "none"] * (case == "same_after_cut")
    with pytest.raises(UserError, match=f"1 skipped, first row 1 .*{reason}. Raise --max_length"):
        load_data(flags(case, "thinks_and_calls", "--max_length", length, *bare), kind)


def test_sampling_stops_where_an_answer_or_a_call_ends(flags):
    data = load_data(flags("call_last", "channels"), "answers")
    assert data.tokenizer.convert_ids_to_tokens(data.end_ids) == ["<|return|>", "<|call|>", "</s>"]


def test_a_kto_prompt_serves_whatever_its_label(preview):
    assert preview("kto_label", "prompts", "plain")[0] == [f"⟦{SUM}⟧"] * 2


def test_a_kto_label_that_nothing_reads_is_named(preview):
    assert "the column label" in preview("kto_label", "prompts", "plain")[1]
