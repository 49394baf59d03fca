import math
from types import SimpleNamespace

import pytest
import torch
import transformers as hf

from rlhf.data import Prompt
from rlhf.flags import GenerativeFlags
from rlhf.generate import Completion
from rlhf.messages import UserError
from rlhf.reward import label_score
from rlhf.run import Reward, Sample
from rlhf.run.classifier import Classifier
from rlhf.run.reward_functions import call_reward_fn
from tests import tiny

SENTIMENT = ("NEGATIVE", "POSITIVE")


def scorer(folder, **flags):
    args = GenerativeFlags(torch_dtype="float32", device="cpu", max_prompt_length=99, **flags)
    score = Classifier(args, str(folder), resident=False)
    return lambda prompts, completions: score(
        [Prompt([], text, [{"role": "user", "content": text}]) for text in prompts], completions
    )


def test_a_label_scores_its_log_odds():
    logits = torch.tensor([[3.0, -3.0], [-3.0, 3.0]])
    assert label_score(logits, 1, False).tolist() == [-6, 6]
    three = torch.randn(4, 3)
    torch.testing.assert_close(label_score(three, 2, True), three.softmax(1)[:, 2])


@pytest.mark.parametrize("label", [None, "HAPPY"])
def test_several_labels_need_a_choice(saved, label):
    with pytest.raises(UserError, match=f"NEGATIVE, POSITIVE.*{label or ''}.*--reward_label"):
        scorer(saved("bert", SENTIMENT), reward_label=label)


@pytest.mark.parametrize("form", ["pair", "text", "completion"])
def test_an_encoder_reads_text_with_its_own_tokenizer(saved, form):
    folder, prompts, answers = (
        saved("bert", SENTIMENT),
        ["the cat", "a"],
        [" sat", " good red film"],
    )
    net, tok = hf.AutoModelForSequenceClassification.from_pretrained(folder), tiny.tokenizer("bert")
    want = []
    for p, a in zip(prompts, answers, strict=True):
        segments = {"pair": (p, a), "text": (p + a,), "completion": (a,)}[form]
        want.append(net(**tok(*segments, return_tensors="pt")).logits[0].diff().item())
    score = scorer(folder, reward_label="positive", reward_input=form)
    assert score(prompts, answers) == pytest.approx(want, abs=1e-5)
    good, bad, long = score(["dog " * 500] * 3, [" good", " bad", " no" * 500])
    assert good != bad and math.isfinite(long)  # over the limit, the answer is still seen


@pytest.mark.parametrize("pad", [0, None])
@pytest.mark.parametrize("family", ["gpt2", "llama", "bloom"])
def test_a_decoder_pools_where_transformers_does(tmp_path, family, pad, capsys):
    tok = tiny.tokenizer()
    tok.chat_template = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    folder = tiny.save(tmp_path, family, ("score",), tok, pad_token_id=pad)
    net, answers = (
        hf.AutoModelForSequenceClassification.from_pretrained(folder),
        ["yes", "no more red"],
    )
    want = [net(**tok(f"the cat</s>{a}</s>", return_tensors="pt")).logits.item() for a in answers]
    assert scorer(folder)(["the cat"] * 2, answers) == pytest.approx(want, abs=1e-5)
    assert scorer(folder, seed=1)(["the cat"], answers[:1]) == pytest.approx(want[:1], abs=1e-5)
    assert want[0] != want[1]
    assert ("not packed" in capsys.readouterr().err) == (family == "bloom")


def test_a_language_model_is_no_reward_model(saved):
    with pytest.raises(UserError, match="no weights for score.weight"):
        scorer(saved())


@pytest.mark.parametrize(
    "result",
    [[1.0, math.nan], [1.0], None, 3.0, [1, math.inf], {0: 0.5, 1: 0.7}, {1, 2}, "12"],
)
def test_a_reward_function_must_return_one_finite_number_each(result):
    with pytest.raises(UserError, match="one finite number for each"):
        call_reward_fn(lambda **_: result, ["a", "b"], ["c", "d"], {})


def test_a_reward_function_gets_only_the_columns_that_it_takes():
    def fn(prompts, completions, level):
        return level

    assert call_reward_fn(fn, ["a"], ["b"], {"level": [2], "id": [7]}) == [2]
    with pytest.raises(UserError, match="level"):
        call_reward_fn(fn, ["a"], ["b"], {})


TAGS = """
def raw(prompts, completions, raw_completions):
    assert completions in (["4", "4", "4"], ["5"] * 3)
    want = ["<ans>4</ans>", "<ans>4</ans>!", "<ans>4</ans>"]
    return [float(text == x) for text, x in zip(raw_completions, want)]

def plain(prompts, completions, **columns):
    return [len(columns)] * len(prompts)
"""


@pytest.mark.parametrize("over_reference", [False, True])
def test_special_tokens_reach_only_a_function_that_asks_for_them(tmp_path, over_reference):
    (tmp_path / "tags.py").write_text(TAGS, encoding="utf-8")
    tok = tiny.tokenizer()
    tok.add_special_tokens({"additional_special_tokens": ["<ans>", "</ans>"]})
    endings = [("</s>", True), ("!", True), ("", False)]  # a token, a stop string, no room
    samples = [
        Sample(
            Prompt([], "", [], reference="5"),
            Completion(tok.encode(f"<ans>4</ans>{end}"), "4", ended),
        )
        for end, ended in endings
    ]
    for name, want in (("raw", 1), ("plain", 0)):
        args = GenerativeFlags(
            reward_fn=f"{tmp_path}/tags.py:{name}",
            stop_sequences=["!"],
            reward_over_reference=over_reference,
        )
        assert Reward(args, SimpleNamespace(tokenizer=tok))(samples) == [want] * 3
