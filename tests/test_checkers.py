import random
from fractions import Fraction

import pytest

from examples import gsm8k_reward
from recipes import arithmetic
from rlhf.checkers import calculate, decimal, final_number, gold_number, is_right
from rlhf.messages import UserError
from tests import running, tiny

READ = {
    "It drops to -8 degrees.": -8,
    "It drops to −8.": -8,
    "We owe -$25, sadly": -25,
    "We owe $-25": -25,
    "That is **1,234,567.50** in all.": 1234567.5,
    "So 9 pies, all warm, all sweet.": 9,
    "About .25": 0.25,
    "It is 7/8.": 0.875,
    "It is 7 / 8": 0.875,
    "It takes 2 1/2 hours": 2.5,
    "It is 15%.": 15,
    "x=3e-4": 0.0003,
    "The area is 24 cm^2.": 24,
    "They ran 12km.": 12,
    "Answer:17": 17,
    "19 - 4 = 15!": 15,
    "a 6-pack": 6,
    "It costs 3 * 6 = US$18": 18,
    "答案是18个": 18,
    "So *18*.": 18,
    "about 2.5 million": 2500000,
    "\\boxed{\\textbf{18}}": 18,
    "\\boxed{90^\\circ}": 90,
    "\\boxed{18\\,\\text{km}}": 18,
    "\\boxed{18\\ \\text{cm}^2}": 18,
    "\\boxed{\\frac12}": 0.5,
    "\\boxed{- 5}": -5,
    "#### 18 dollars\n\nQuestion: Tom has 5": 18,
    "So $\\boxed{31}$ cups on 4 trays.": 31,
    "\\boxed{3}? No: \\boxed{x = 5{,}600}": 5600,
    "\\(\\boxed{5\\,600 \\text{ cups}}\\)": 5600,
    "\\boxed{-\\dfrac{3}{8}}": -0.375,
    "\\boxed{1\\frac{1}{2}}": 1.5,
    "#### Step 1: Add\n2 + 3 = 5\n#### 5\nQuestion: Tom has 9": 5,
    "#### Step 1: Add\nThe sum is 5.\n#### Step 2: Check\nIt holds.": 5,
    "#### 1. Add them\nThe sum is 5.": 5,
    "<think>end with #### 4\n</think>It is 5": 5,
}
UNREAD = ["", "many", "2^3", "at 5:30", "3,5", "1,2,3", "1.2.3", "10-4", "3*4", "1/0", "4 7"]
UNREAD += ["\\sqrt{2}", "\\boxed{2\\pi}", "\\boxed{3, 4}", "\\boxed{7", "<think>it is 5"]
UNREAD += ["5 \\pi", "5π", "5²", "\\sqrt 2", "√2", "3½", "\\boxed{5 \\pi}", "\\boxed{5²}"]
UNREAD += ["9" * 5000, "1e9999", "1" + "ab" * 50 + "1"]  # these could take for ever


@pytest.mark.parametrize("text", READ)
def test_the_final_number(text):
    assert final_number(text) == Fraction(str(READ[text]))


@pytest.mark.parametrize("text", UNREAD, ids=lambda text: text[:20])
def test_no_part_of_something_else_passes_for_a_number(text):
    assert final_number(text) is None


def test_any_number_is_read_as_python_writes_it():
    rng = random.Random(0)
    for _ in range(500):
        x = round(rng.uniform(-1, 1) * 10 ** rng.randint(0, 9), rng.choice([None, 2]))
        written = rng.choice([f"{x:,}", f"{x}", f"{x:.2f}", f"{x:,.2f}"])
        text = rng.choice(["It is {}.", "3 + 4 = {}", "\\boxed{{{}}} of 3", "#### {}\n8", "({})"])
        for gold in (x, str(x), f"{x:,}", f"1 + 2\n#### {written}"):
            assert is_right(text.format(written), gold), (text, written, gold)
        assert not is_right(text.format(written), x + 1)
    assert is_right("1/3", 1 / 3) and not is_right("0.33", "1/3") and is_right("0.00003", 3e-05)
    assert not is_right(str(10**20 + 1), 10**20)


@pytest.mark.parametrize(
    "gold", ["\\sqrt{3}", "\\pi", "two", "", None, True, float("nan"), "1 or 2"]
)
def test_a_gold_that_is_no_plain_number_is_refused(gold):
    with pytest.raises(ValueError, match="not a plain number"):
        gold_number(gold)


@pytest.mark.parametrize("script", ["grpo", "sample"])
@pytest.mark.parametrize(("module", "column"), [(gsm8k_reward, "answer"), (arithmetic, "result")])
def test_a_bad_gold_is_refused_before_any_weights_load(
    train, saved, tmp_path, monkeypatch, script, module, column
):
    rows = [{"prompt": f"{i}?", column: str(i)} for i in range(30)]
    rows[17][column] = "\\sqrt{2}"
    data, reward = tiny.write(tmp_path / "a.jsonl", rows), f"{module.__file__}:correct"
    monkeypatch.setattr("rlhf.pretrained.load.load_net", None)
    with pytest.raises(UserError, match=r"1 values.*'17\?'.*sqrt.*not a plain number"):
        if script == "sample":
            flags = ["--model_name_or_path", saved(), "--prompts_file", data, "--reward_fn", reward]
            running.call("sample", flags)
        train("grpo", data=data, reward_fn=reward, validation_split_percentage=0)


def test_latex_is_left_to_math_verify():
    pytest.importorskip("math_verify")
    from examples import math_reward

    cases = [
        ("So \\boxed{\\frac{4}{14}}", "\\frac{2}{7}", 1),
        ("\\boxed{7}", "\\frac{2}{7}", 0),
        ("It is $2\\sqrt{2}$.", "$\\sqrt{8}$", 1),
        ("<think>\\boxed{\\pi}</think>\\boxed{3}", "\\pi", 0),
        ("It is 12.", 12, 1),
        ("It is 0.00003", 3e-05, 1),
    ]
    said, golds, want = zip(*cases, strict=True)
    assert math_reward.correct(said, golds) == list(want)
    with pytest.raises(ValueError, match="cannot read"):
        math_reward.read_gold("")


@pytest.mark.parametrize(
    ("expression", "want"),
    [
        ("1,250 * 4", "5000"),
        ("10 + 20 + 30", "60"),
        ("2 + 3 × (4 − 1)", "11"),
        ("$4.50 x 2", "9"),
        ("0.1 + 0.2", "0.3"),
        ("007 ÷ 3", "2.33333333333"),
        ("-2^2 + 2**-1", "-3.5"),
        ("1 / 400000000", "0.0000000025"),
    ],
)
def test_the_calculator_reads_a_whole_expression(expression, want):
    assert decimal(calculate(expression)) == want


def test_the_calculator_agrees_with_python():
    rng = random.Random(0)

    def expression(depth):
        if depth == 0:
            return str(rng.choice([rng.randint(1, 99), rng.randint(1, 999) / 10]))
        text = f"{expression(rng.randrange(depth))} {rng.choice('+-*/')} {expression(depth - 1)}"
        return rng.choice(["{}", "({})", "-({})"]).format(text)

    for text in (expression(rng.randint(1, 3)) for _ in range(300)):
        assert float(calculate(text)) == pytest.approx(eval(text))


@pytest.mark.parametrize(
    "expression",
    [
        *("", "1 +", "2 3", "2 (3)", "()", "1 / 0", "0 ^ -1", "7 // 2", "7 % 2", "1,2", "len('a')"),
        *("9 ^ 9 ^ 9", "2 ^ 0.5", "(99 ^ 99) ^ 99", "1 + " * 100 + "1", "(" * 99 + "1", "-" * 199),
    ],
    ids=lambda text: text[:20],
)
def test_the_calculator_refuses_all_else(expression):
    with pytest.raises(ValueError):
        calculate(expression)
