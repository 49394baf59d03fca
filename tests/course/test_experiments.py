"""The experiments come out as the chapters say, and the planted bugs can be fixed."""

import pytest

from course import bugs, experiments
from course.lab import Lab, logged
from tests.course.pages import COURSE, chapter, numbers, table, text_of

WRONG_MENDS = {
    1: ("batch.seq % 2 == 1", "batch.seq >= 0"),  # imitates both answers
    2: ("token_rewards(logp - ref_logp,", "token_rewards(logp,"),  # a bonus for entropy
    3: ("tau=1 - args.tau", "tau=0.5"),
}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    return Lab(tmp_path_factory.mktemp("experiments"))


# A run that samples takes another path once rounding changes one token, so it gets more room.
@pytest.mark.parametrize(
    ("name", "number", "heading", "room"),
    [
        ("logprobs", 1, "exact, T=1", 0.03),
        ("sft", 2, "after SFT", 0.03),
        ("reward", 3, "less the shift", 0.2),
        ("dpo", 3, "optimum", 0.05),
        ("orpo", 4, "β=4", 0.05),
        ("kl", 6, "κ=2", 0.08),
        ("ilql", 7, "τ=0.9", 0.2),
        ("counts", 8, "relative error, global count", 0.01),
        ("overoptimization", 10, "κ=0.2", 0.1),
    ],
)
def test_a_chapters_table_is_the_experiments(lab, capsys, name, number, heading, room):
    found = experiments.EXPERIMENTS[name](lab)
    (_, rows), *columns = table(chapter(number), heading).items()
    for title, printed in columns:
        values = [found[title][row] for row in rows]
        assert values == pytest.approx(numbers(printed).tolist(), abs=room), title
    experiments.show(found)
    assert heading in capsys.readouterr().out


def test_the_naive_reward_is_hacked(lab):
    found = experiments.hack(lab)
    assert found["likeliest answer"]["step 40"].count("good") > 1
    assert found["true reward"]["step 4"] > 0 > -1.5 > found["true reward"]["step 40"]


def test_a_baseline_makes_a_shift_harmless(lab, monkeypatch):
    monkeypatch.setattr(experiments, "SEEDS", 1)
    ends = experiments.baseline(lab)["seed 0"]
    assert ends["distance, baseline, scores + 5"] == pytest.approx(
        ends["distance, baseline"], abs=0.05
    )
    assert ends["distance, no baseline, scores + 5"] > ends["distance, baseline, scores + 5"]


def test_the_clip_shortens_the_first_step(lab, monkeypatch):
    monkeypatch.setattr(experiments, "SEEDS", 1)
    experiments.clip(lab)
    with_clip, without = (
        logged(lab.folder / f"clip-{i}", "ppo/policy/approxkl")[1] for i in (0, 1)
    )
    assert 2 * with_clip < without


@pytest.mark.parametrize("number", bugs.MYSTERIES)
def test_a_planted_bug_fails_its_check_until_it_is_mended(lab, number):
    assert not bugs.is_mended(lab, number)
    copy, (right, wrong) = bugs.your_copy(lab, number), bugs.MYSTERIES[number].edit
    solutions = text_of(COURSE / "bugs/solutions.md")
    assert f"`{right}`" in solutions and f"`{wrong}`" in solutions
    text = copy.read_text(encoding="utf-8")
    copy.write_text(text.replace(*WRONG_MENDS[number]), encoding="utf-8")
    assert WRONG_MENDS[number][0] in text and not bugs.is_mended(lab, number)
    copy.write_text(text.replace(wrong, right), encoding="utf-8")
    assert bugs.is_mended(lab, number)


def test_a_bugs_curves_are_drawn(lab):
    bugs.draw_curves(lab, 1)
    assert (lab.folder.parent / "bug-1/curves.png").stat().st_size > 10_000
