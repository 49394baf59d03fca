"""The manual's commands run, at a tiny size, and its links and names lead somewhere."""

import functools
import importlib
import io
import re
import shlex

import pytest

from tests import running, tiny
from tests.running import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def text_of(page):
    return page.read_text(encoding="utf-8")


def commands(page):
    blocks = "".join(re.findall(r"```bash\n(.*?)```", text_of(page), re.DOTALL))
    return [shlex.split(line, comments=True) for line in blocks.replace("\\\n", " ").splitlines()]


def test_commands_run(saved, tmp_path, monkeypatch):
    """In order, so that a later one finds what the README's made."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.StringIO("hello\n"))
    for folder in ("recipes", "examples"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    rows, tokenizer = tiny.pairs(), tiny.tokenizer()
    tokenizer.chat_template = "{% for m in messages %}>{{ m.content }}</s>{% endfor %}>"
    chat_model = tiny.save(tmp_path / "chat-model", tok=tokenizer)
    tiny.write("alpaca.json", [{"instruction": r["prompt"], "output": r["chosen"]} for r in rows])
    sides = [
        {k: f"\n\nHuman: {r['prompt']}\n\nAssistant:{r[k]}" for k in ("chosen", "rejected")}
        for r in rows
    ]
    tiny.write("hh.jsonl.gz", sides)
    tiny.write("gsm8k.jsonl", [{"question": r["prompt"], "answer": "#### 1"} for r in rows])
    tiny.write("prompts.jsonl", [{"prompt": r["prompt"]} for r in rows])
    rated = [
        {"prompt": r["prompt"], "response": r[side], "helpfulness": rating}
        for r in rows
        for rating, side in enumerate(["rejected", "chosen"])
    ]
    tiny.write("helpsteer2.jsonl", rated)
    for name in ("stories-train", "pairs-train"):  # the recipe would download them
        tiny.write(f"outputs/headlines/{name}.jsonl", rows)
    for name in ("stories-tune", "pairs-tune"):
        tiny.write(f"outputs/headlines/{name}.jsonl", [rows[0] | {"prompt": "zzz"}])

    ran = set()
    for words in (words for page in PAGES for words in commands(page)):
        found = [
            m[1]
            for word in words
            if (m := re.fullmatch(r"(?:examples\.)?(?:train_)(\w+)(?:\.py)?", word))
        ]
        if not (found or "sample.py" in words):
            assert not words or words[0] != "make" or f"\n{words[1]}:" in text_of(ROOT / "Makefile")
            continue
        script = found[0] if found else "sample"
        start = next(
            (i for i, word in enumerate(words) if word.startswith("--") and "nproc" not in word),
            None,
        )
        flags = (
            [saved() if re.match("HuggingFaceTB/|distilbert/", w) else w for w in words[start:]]
            if start
            else ["--config", "demo"]
        )
        for i in range(len(flags)):
            if start and words[start + i].endswith("-Instruct"):
                flags[i] = chat_model
        if "demo" in flags:
            flags += ["--model_name", saved(), "--train_file", "hh.jsonl.gz"]
            flags += ["--reward_model_name_or_path", saved("bert", ("NEGATIVE", "POSITIVE"))]
        if any("_word_problems" in str(word) for word in flags):
            flags += ["--model_name", chat_model, "--num_eval_prompts", "4"]
        flags += ["--max_steps", "1"] * (script != "sample") + ["--max_new_tokens", "4"] * (
            script != "reward"
        )
        if words[0] == "torchrun":
            running.Ranks(script, flags, 2, tmp_path / "log").succeed()
        elif "--preview" in flags:
            with pytest.raises(SystemExit, match="0"):
                running.call(script, flags)
        else:
            running.call(script, flags)
        ran.add(script)
    assert ran == {*running.SCRIPTS, "sample", "dpo", "grpo", "tool"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_names(page):
    for target in re.findall(r"\]\((?!http)([^)]+)\)", text_of(page)):
        file, _, anchor = target.partition("#")
        path = page.parent / file if file else page
        assert path.exists(), target
        if anchor and path.suffix == ".md":
            headings = re.findall(r"^#+ (.*)", text_of(path), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings
            ], target
    for module, name in re.findall(
        r"`(losses|rollout|kl|heads|batch|logprobs)\.(?!py|safetensors)([\w.]+)`", text_of(page)
    ):
        assert functools.reduce(getattr, name.split("."), importlib.import_module(f"rlhf.{module}"))
    for file, pattern in re.findall(r"`(tests/\S+) -k (\w+)`", text_of(page)):
        assert re.search(rf"def test_\w*{pattern}", text_of(ROOT / file))


def test_each_detail_links_to_its_line():
    text = text_of(ROOT / "docs/details.md")
    links = re.findall(r"\[`(.*)`\]\(\.\./(\S+)#L(\d+)\)", text)
    assert len(links) == text.count("#L") > 20
    for code, file, number in links:
        lines = [i for i, line in enumerate(text_of(ROOT / file).splitlines(), 1) if code in line]
        assert int(number) in lines, f"`{code}` is now at {file} {lines}"


def test_the_readmes_excerpt_is_in_the_script():
    [excerpt] = re.findall(r"```python\n(.*?)```", text_of(PAGES[0]), re.DOTALL)
    lines = (line.strip() for line in text_of(ROOT / "train_ppo.py").splitlines())
    assert all(line.strip() in lines for line in excerpt.splitlines() if line.strip() != "...")


def test_the_readme_lists_every_page():
    assert all(f"(docs/{page.name})" in text_of(PAGES[0]) for page in PAGES[1:])
