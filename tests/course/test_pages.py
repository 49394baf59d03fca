"""The pages' excerpts, links, flags and commands are true of the code as it is."""

import itertools
import re
import shlex

import pytest

from benchmarks import headlines, learn_arithmetic, svamp
from course import bugs, experiments, figures, grade, judge, world
from rlhf.flags import parse
from rlhf.flags.values import declared
from tests import running
from tests.course.pages import COURSE, NOTEBOOK, agree, chapter, said, table, text_of

PAGES = [*sorted(COURSE.rglob("*.md")), NOTEBOOK]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(COURSE)))


def lines_of(code):
    return "".join(f"\n{line.strip()}" for line in code.strip().splitlines()) + "\n"


@pytest.mark.parametrize("page", sorted(COURSE.glob("*.md")), ids=lambda page: page.name)
def test_excerpts_are_in_the_file_that_was_last_linked(page):
    """Line for line, apart from indentation. A line of three dots skips ahead."""
    text = text_of(page)
    for block in re.finditer(r"```python\n(.*?)```", text, re.DOTALL):
        file = re.findall(r"\]\(([^)]+\.py)\)", text[: block.start()])[-1]
        rest = lines_of(text_of(page.parent / file))
        for part in map(lines_of, re.split(r"^ *\.\.\.$", block[1], flags=re.MULTILINE)):
            assert part in rest, f"{file} no longer has:{part}"
            rest = "\n" + rest.partition(part)[2]


@each_page
def test_links_lead_to_what_they_name(page):
    prose = re.sub(r"```.*?```", "", text_of(page), flags=re.DOTALL)
    for label, target in re.findall(r"\[([^][]*)\]\((?!http)([^)]+)\)", prose):
        file, _, anchor = target.partition("#")
        path = page.parent / file if file else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", text_of(path), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
            assert anchor in anchors, target
        if path.suffix == ".py" and (name := re.fullmatch(r"`(\w+)`", label)):
            assert re.search(rf"(def|class) {name[1]}\b", text_of(path)), label


@each_page
def test_flags_in_the_prose_exist(page):
    scripts = [*running.SCRIPTS, "sample"]
    known = {name for script in scripts for name in declared(running.module_of(script).Args)}
    assert set(re.findall(r"`--(\w+)", text_of(page))) <= known


def commands():
    blocks = (
        b for page in PAGES for b in re.findall(r"```bash\n(.*?)```", text_of(page), re.DOTALL)
    )
    lines = itertools.chain(*(block.replace("\\\n", " ").splitlines() for block in blocks))
    return [shlex.split(line, comments=True) for line in lines]


@pytest.mark.parametrize("words", commands(), ids=" ".join)
def test_commands_name_what_exists(words, tmp_path, monkeypatch):
    """The other tests here, and those of tests/world, run what the commands call."""
    monkeypatch.chdir(tmp_path)  # away from any outputs that a reader has made
    (tmp_path / "recipes").symlink_to(running.ROOT / "recipes")
    match words:
        case ["python", "-m", "course.experiments", name]:
            assert name in experiments.EXPERIMENTS
        case ["python", "-m", "course.bugs", number] | [
            "python",
            "-m",
            "course.bugs",
            number,
            "--check",
        ]:
            assert int(number) in bugs.MYSTERIES
        case ["python", "-m", "course.grade", name]:
            assert name in grade.EXERCISES
        case ["python", "-m", "course.judge", name, script]:
            assert name in judge.ALGORITHMS and script == f"my_{name}.py"
        case ["python", "-m", "rlhf.check", script] | ["mv", script, _]:
            assert any(other[0] == "cp" and other[2] == script for other in commands())
        case ["python", "-m", "examples.train_grpo", *flags]:
            parse(running.module_of("grpo").Args, flags)
        case ["python", "-m", "benchmarks.learn_arithmetic", *flags]:
            learn_arithmetic.options().parse_args(flags)
        case ["python", "-m", "benchmarks.svamp", *flags]:
            svamp.options().parse_args(flags)
        case ["python", "-m", "benchmarks.headlines", *flags]:
            headlines.options().parse_args(flags)
        case ["python", script, *flags]:
            name = running.kind_of(running.ROOT / script)
            parse(running.module_of(name).Args, flags, demo=name)
        case ["cp", path, _] | ["git", "apply", path]:
            assert (running.ROOT / path).is_file()
        case _:
            assert words[:2] == ["pip", "install"], "a new kind of command needs a case here"


def test_the_worlds_rewards():
    rows = table(chapter(1), "any nonsense")
    rewards = world.REWARDS | {"any nonsense": world.NONSENSE}
    agree([rows[answer][0] for answer in rewards], rewards.values())
    agree(said(chapter(1), "That makes {} possible answers"), [len(world.ANSWERS)])


def test_the_pictures_are_drawn_and_shown(tmp_path):
    figures.main(tmp_path)
    drawn = {path.name for path in tmp_path.iterdir()}
    shown = set(re.findall(r"\(images/(?!world)(.*?)\)", "".join(map(text_of, PAGES))))
    assert drawn == shown


@each_page
def test_the_star_of_the_best_policy_is_escaped(page):
    """Two bare ones in a paragraph would set the text between them in italics."""
    assert "π*" not in re.sub(r"```.*?```|`[^`\n]*`", "", text_of(page), flags=re.DOTALL)
