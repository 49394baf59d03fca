"""Each exercise's check passes its solution, and fails the mistakes that a student would make."""

import inspect
import shutil
import subprocess

import pytest

from course import grade, judge, workbook
from course.lab import Lab
from course.solutions import workbook as solutions
from tests import running
from tests.course.pages import COURSE, table, text_of

MISTAKES = [
    ("log_probs", " - logits.logsumexp(1)", ""),
    ("sft_loss", "logp.sum() / n_tokens", "logp.mean()"),
    ("sft_loss", "return -logp.sum() / n_tokens", "pass"),
    ("sft_loss", "logp.sum() / n_tokens", "logp.sum().item() / n_tokens"),
    ("reward_loss", "- margin", "+ margin"),
    ("log_odds", "-m.expm1()", "1 - m.exp()"),
    ("orpo_loss", "log_odds(m_w) - log_odds(m_l)", "m_w - m_l"),
    ("gae", "gamma * lam", "lam"),
    ("ppo_policy_loss", "torch.maximum(-advantages * ratio, ", "("),
    ("ppo_value_loss", "maximum", "minimum"),
    ("next_kappa", "kappa / 2", "-9"),
    ("next_kappa", "-0.2), 0.2)", "-1), 1)"),
    ("ilql_value_losses", ".detach()", ""),
    ("ilql_value_losses", "u < 0", "u > 0"),
]
WRONG_ALGORITHMS = [  # edits of the solutions
    ("rloo", "(rewards - others)", "rewards"),
    ("rloo", "(rewards - others)", "(rewards - rewards.mean(1, keepdim=True))"),
    ("rloo", "(rewards - others)", "((rewards - others) / (rewards.std(1, keepdim=True) + 1e-4))"),
    ("rloo", "scores - args.beta * answer_kl", "scores"),
    ("rloo", "scores - args.beta * answer_kl", "scores + args.beta * answer_kl"),
    ("rloo", "x.sum() for x", "x.mean() for x"),
    ("ipo", "1 / (2 * args.beta)", "2 * args.beta"),
    ("ipo", "1 / (2 * args.beta)", "1 / 2 * args.beta"),
    ("ipo", "1 / (2 * args.beta)", "1 / args.beta"),
    ("ipo", "answer_sum(log_ratio)", "answer_mean(log_ratio)"),
    ("ipo", "answer_sum(log_ratio)", "answer_sum(args.beta * log_ratio)"),
    ("ipo", " - reference(batch).logp", ""),
]


def status_of(main, *argv):
    with pytest.raises(SystemExit) as stop:
        main(list(argv))
    return stop.value.code


def test_the_page_the_workbook_and_the_solutions_agree():
    listed = table(text_of(COURSE / "exercises.md"), "function")["function"]
    assert [name.strip("`") for name in listed] == list(grade.EXERCISES)
    for name in grade.EXERCISES:
        empty, solved = (
            inspect.signature(getattr(module, name)) for module in (workbook, solutions)
        )
        assert empty == solved


def test_the_solutions_are_right_and_an_empty_function_is_not(monkeypatch, capsys):
    def empty(rewards, values, gamma, lam):
        raise NotImplementedError

    monkeypatch.setattr(grade, "workbook", solutions)
    assert status_of(grade.main) == 0
    monkeypatch.setattr(solutions, "gae", empty)
    assert status_of(grade.main, "gae", "sft_loss") == 1
    assert capsys.readouterr().out.endswith("gae: not written yet\nsft_loss: right\n1 of 2 right\n")
    assert status_of(grade.main, "gea") == 2


@pytest.mark.parametrize(("name", "right", "wrong"), MISTAKES)
def test_a_mistake_is_shown_with_its_inputs(name, right, wrong):
    source, names = inspect.getsource(getattr(solutions, name)), dict(vars(solutions))
    assert right in source
    exec(source.replace(right, wrong), names)
    report = grade.first_mistake(name, names[name])
    assert all(f" {key} = " in report for key in inspect.signature(names[name]).parameters)


@pytest.mark.parametrize(("name", "original"), [("ipo", "dpo"), ("rloo", "grpo")])
def test_a_copy_is_right_only_with_its_patch(name, original, tmp_path, monkeypatch, train):
    monkeypatch.chdir(tmp_path)
    script = f"my_{name}.py"
    assert status_of(judge.main, name, script) == 2
    shutil.copy(running.ROOT / f"examples/train_{original}.py", script)
    assert status_of(judge.main, name, script) == 1
    subprocess.run(["git", "apply", COURSE / f"solutions/{name}.patch"], check=True)
    assert status_of(judge.main, name, script) == 0

    # The part of `rlhf.check` that a changed loss could break.
    copy = (tmp_path / script).rename(tmp_path / f"train_{original}.py")
    whole, cut = (running.steps(train(copy, micro_batch_tokens=size)) for size in (4096, 1))
    for metric in ("loss", "grad_norm"):
        assert [row[metric] for row in cut] == pytest.approx(
            [row[metric] for row in whole], rel=1e-3, abs=1e-5
        )


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    return Lab(tmp_path_factory.mktemp("judged"))


@pytest.mark.parametrize(("name", "right", "wrong"), WRONG_ALGORITHMS)
def test_a_likely_mistake_has_another_gradient(lab, tmp_path, name, right, wrong):
    script = tmp_path / f"my_{name}.py"
    shutil.copy(running.ROOT / f"examples/train_{judge.ALGORITHMS[name][0]}.py", script)
    subprocess.run(["git", "apply", COURSE / f"solutions/{name}.patch"], check=True, cwd=tmp_path)
    ratio = judge.gradient_ratio(lab, name, running.edited(script, tmp_path, (right, wrong)))
    assert abs(ratio - 1) > 2 * judge.GRADIENT_LIMIT
