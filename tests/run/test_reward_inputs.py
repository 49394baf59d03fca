"""A reward reads the row and the answer, and never the policy's template."""

import json
import math

import pytest
import torch
import transformers as hf

import sample
from examples.gsm8k_reward import correct
from rlhf.data import load_data
from rlhf.data.prompts import prompt_encoder, prompts_to_sample
from rlhf.flags import InferenceFlags
from rlhf.generate import Completion
from rlhf.messages import UserError
from rlhf.reward import RewardModel
from rlhf.run import Reward, Sample
from tests import running, tiny
from tests.data.helpers import chat, template
from tests.templates import tokenizer_for

CPU = {"device": "cpu", "torch_dtype": "float32"}
CHAT = (
    "system: be kind</s>{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
HH = "\n\nHuman: the cat\n\nAssistant: no\n\nHuman: a dog\n\nAssistant:"
PROMPTS = {
    "string": {"prompt": "the cat"},
    "transcript": {"prompt": HH},
    "one message": {"prompt": chat("the cat")},
    "messages": {"prompt": chat("the cat", "no", "a dog", system="sure")},
    "alpaca": {"instruction": "the cat", "input": "a dog"},
}


def with_template(folder, source, family="llama", tok=None):
    tok = tok or tiny.tokenizer()
    tok.chat_template = source
    return tiny.save(folder, family, tok=tok)


def score(policy, rows, written, **flags):
    """The rewards of `written`, as if the policy had sampled it after its template's own space."""
    args = InferenceFlags(model_name_or_path=policy, **CPU | flags)
    encoder = prompt_encoder(args)
    tok, samples = encoder.chat.tokenizer, []
    for prompt in prompts_to_sample(rows, encoder, args):
        is_after_role = prompt.text.endswith("assistant:")
        ids = tok.encode(" " * is_after_role + written, add_special_tokens=False)
        samples.append(Sample(prompt, Completion(ids, tok.decode(ids, skip_special_tokens=True))))
    return Reward(args, tokenizer=tok)(samples)


@pytest.mark.parametrize("layout", PROMPTS)
@pytest.mark.parametrize(
    "start, flags",
    [
        ("bert", {"template_name": "hh"}),
        ("gpt2", {}),
        ("gpt2", {"template_name": "hh", "max_length": 16, "max_prompt_length": 14}),
        ("gpt2", {"reward_input": "text"}),
        ("chat", {}),
        ("chat", {"reward_input": "text", "template_name": "none"}),
        ("dated", {"template_date": "2001-02-03"}),
    ],
)
def test_a_reward_model_reads_the_tokens_that_it_was_trained_on(
    saved, tmp_path, monkeypatch, layout, start, flags
):
    own = {"chat": "<s>" + CHAT, "dated": "{{ strftime_now('%Y') }}" + CHAT}
    model = with_template(tmp_path / "start", own[start]) if start in own else saved(start)
    rows, script = [PROMPTS[layout] | {"chosen": "good film", "rejected": "bad"}], "reward"
    flags = {"model_name_or_path": model, "train_file": rows, "max_steps": 1} | flags | CPU
    args = running.module_of(script).Args(output_dir=tmp_path / "judge", **flags)
    judge = running.module_of(script).main(args)
    [example] = load_data(args, "reward_pairs").examples(1)

    read, collate = [], RewardModel.collate
    monkeypatch.setattr(RewardModel, "collate", lambda m, x: read.extend(x) or collate(m, x))
    for policy in (with_template(tmp_path / "policy", CHAT), saved()):
        if policy == saved() and layout != "string":
            continue  # it would write its fallback template's space, which `score` does not add
        score(policy, rows, "good film", reward_model_name_or_path=judge)
        assert read[-1].sequences[0].ids == example.sequences[0].ids


@pytest.mark.parametrize("layout", ["string", "one message"])
def test_a_cross_encoder_gets_the_bare_question(saved, tmp_path, layout):
    judge, policy = saved("bert", ("score",)), with_template(tmp_path, CHAT)
    net = hf.AutoModelForSequenceClassification.from_pretrained(judge)
    want = net(**tiny.tokenizer("bert")("the cat", "good", return_tensors="pt")).logits.item()
    got = score(policy, [PROMPTS[layout]], "good", reward_model_name_or_path=judge)
    assert got == pytest.approx([want], abs=1e-5)


@pytest.mark.parametrize(
    "layout, want",
    list(zip(PROMPTS, ["the cat", HH, "the cat", "a dog", "the cat\n\na dog"], strict=True)),
)
def test_a_function_gets_the_prompt_as_it_was_written(tmp_path, layout, want):
    def same(prompts):
        return [prompt == want for prompt in prompts]

    policy = with_template(tmp_path, CHAT)
    assert score(policy, [PROMPTS[layout]], "good", reward_fn=same) == [1]


def test_a_prompt_stays_the_same_through_training_truncation_and_later_turns(tmp_path):
    gold, ppo = {row["prompt"] * 9: i for i, row in enumerate(tiny.pairs())}, "ppo"
    flags = {"train_file": [{"prompt": prompt} for prompt in gold], "max_prompt_length": 48}
    flags |= {"reward_fn": lambda prompts: [gold[p] for p in prompts], "max_steps": 1}
    flags |= {"reply_fn": lambda: "more", "max_turns": 2, "stop_sequences": list("aeiou")}
    flags |= {"model_name_or_path": with_template(tmp_path / "chat", CHAT), "num_eval_prompts": 2}
    module = running.module_of(ppo)
    folder = module.main(module.Args(output_dir=tmp_path / "a", max_new_tokens=8, **flags | CPU))
    assert running.steps(folder)[0]["conversation/turns"] > 1


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("written, want", [("so it is 4", 0), ("\\boxed{5}</think>4", 1)])
def test_a_thought_that_the_template_opened_is_not_graded(tmp_path, special, written, want):
    tok = tokenizer_for(template("opens_thought")) if special else tiny.tokenizer()
    tok.add_tokens(["<think>", "</think>"], special_tokens=special)
    policy = with_template(tmp_path, template("opens_thought"), tok=tok)
    assert score(policy, [{"prompt": "2+2?", "answer": 4}], written, reward_fn=correct) == [want]


def test_a_completion_starts_with_its_prefill(tmp_path):
    rows, seen = [{"prompt": chat("the cat", "sure, a")}], []
    policy = with_template(tmp_path, CHAT)
    score(policy, rows, " dog", reward_fn=lambda completions: seen.extend(completions) or [0])
    assert seen == ["sure, a dog"]


@pytest.mark.parametrize(
    "problem_type", [None, "single_label_classification", "multi_label_classification"]
)
def test_a_labels_probability_is_the_pipelines(saved, problem_type):
    judge = saved("bert", ("rude", "insult", "spam"), problem_type=problem_type)
    verdicts = hf.pipeline("text-classification", judge, top_k=None)(["good film"])[0]
    want = next(x["score"] for x in verdicts if x["label"] == "insult")
    flags = {"reward_model_name_or_path": judge, "reward_label": "insult"}
    flags["reward_input"], rows = "completion", [PROMPTS["string"]]
    [probability] = score(saved(), rows, "good film", reward_as_probability=True, **flags)
    [log_odds] = score(saved(), rows, "good film", **flags)
    assert (probability, log_odds) == pytest.approx((want, math.log(want / (1 - want))), abs=1e-5)


def test_a_regression_head_gives_its_own_output_and_no_probability(saved):
    judge, rows = saved("bert", ("help", "truth"), problem_type="regression"), [PROMPTS["string"]]
    net = hf.AutoModelForSequenceClassification.from_pretrained(judge)
    want = net(**tiny.tokenizer("bert")("the cat", "good", return_tensors="pt")).logits[0, 1]
    flags = {"reward_model_name_or_path": judge, "reward_label": "truth"}
    assert score(saved(), rows, "good", **flags) == pytest.approx([want.item()], abs=1e-5)
    with pytest.raises(UserError, match="regression head"):
        score(saved(), rows, "good", reward_as_probability=True, **flags)


@pytest.mark.parametrize("start", ["", "<s>"])
def test_a_causal_reward_model_reads_one_bos(saved, tmp_path, start):
    tok = tiny.tokenizer(bos=True)
    tok.backend_tokenizer.post_processor = tiny.processors.TemplateProcessing(
        "<s> $A", "<s> $A <s> $B", special_tokens=[("<s>", 1)]
    )
    judge = tiny.save(tmp_path, "llama", ("score",), tok)
    net = hf.AutoModelForSequenceClassification.from_pretrained(judge)
    want = net(**tok("the cat good", return_tensors="pt")).logits.item()
    got = score(saved(), [{"prompt": start + "the cat"}], " good", reward_model_name_or_path=judge)
    assert got == pytest.approx([want], abs=1e-5)


@pytest.mark.parametrize("use_peft", [False, True])
@pytest.mark.parametrize("problem_type", ["single_label_classification", "regression"])
def test_a_reward_model_from_a_classifier_opens_and_resumes(
    train, saved, capsys, use_peft, problem_type
):
    flags = {"model": saved("bert", ("bad", "good"), problem_type=problem_type), "save_steps": 3}
    folder = train("reward", use_peft=use_peft, **flags)
    assert "has 2 labels" in capsys.readouterr().err
    train("reward", folder, use_peft=use_peft, resume=True, max_steps=4, **flags)
    rows = [PROMPTS["string"]]
    for judge in (folder, folder / "checkpoint-3"):
        [got] = score(saved(), rows, "a", reward_model_name_or_path=judge)
        if not use_peft:
            net = hf.AutoModelForSequenceClassification.from_pretrained(judge)
            want = net(**tiny.tokenizer("bert")("the cat", "a", return_tensors="pt")).logits
            assert got == pytest.approx(want.item(), abs=1e-5) and net.config.problem_type is None


@pytest.mark.parametrize("labels", [None, ("bad", "good")])
def test_a_random_head_is_not_evaluated(train, saved, labels):
    with pytest.raises(UserError, match="would evaluate a random one"):
        train("reward", model=saved("gpt2", labels), max_steps=0)


@pytest.mark.parametrize("use_peft", [False, True])
def test_a_reward_model_keeps_its_head_and_its_input(train, capsys, use_peft):
    first = train("reward", reward_input="completion", use_peft=use_peft)
    again = train("reward", model=first, max_steps=0)
    assert running.read_log(again)[0]["eval/loss"] == pytest.approx(
        running.read_log(first)[-1]["eval/loss"], abs=1e-5
    )
    further = train("reward", model=first)
    assert json.loads((further / "rlhf.json").read_bytes())["reward_input"] == "completion"
    assert "random" not in capsys.readouterr().err.replace(str(first.parent), "")


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_an_encoder_decoder_trains_on_rows_with_any_number_of_end_tokens(
    train, saved, tmp_path, family
):
    tok = tiny.tokenizer()
    tok.backend_tokenizer.post_processor = tiny.processors.TemplateProcessing(
        "$A </s>", special_tokens=[("</s>", 0)]
    )
    shape = {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 4}
    if family == "bart":
        shape = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
    ids = {"eos_token_id": 0, "pad_token_id": 1, "decoder_start_token_id": 1}
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(family, vocab_size=len(tok), **shape | ids)
    hf.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(start := tmp_path / "start")
    tok.save_pretrained(start)
    answers = [" good", " good" * 50, " good</s> film", " good film", " a", " yes"]
    rows = [{"prompt": f"{i}", "chosen": x, "rejected": " bad"} for i, x in enumerate(answers)]
    flags = {"model": start, "data": tiny.write(tmp_path / "a.jsonl", rows), "max_length": 16}
    judge = train("reward", **flags)
    net = hf.AutoModelForSequenceClassification.from_pretrained(judge)
    want = net(**tok("the cat good", return_tensors="pt")).logits.item()
    got = score(saved(), [PROMPTS["string"]], " good", reward_model_name_or_path=judge)
    assert got == pytest.approx([want], abs=1e-5)


@pytest.mark.parametrize("is_old", [False, True])
def test_a_result_is_sampled_at_the_temperature_of_its_run(train, is_old):
    folder = train("ppo", temperature=0.3, max_steps=1)
    if is_old:  # only args.json had it
        usage = json.loads((folder / "rlhf.json").read_bytes())
        del usage["sampling"]["temperature"]
        (folder / "rlhf.json").write_text(json.dumps(usage), encoding="utf-8")

    def text(**flags):
        args = sample.Args(model_name_or_path=folder, prompt="a", max_new_tokens=20, **flags)
        return sample.main(args)[0].text

    assert text() == text(temperature=0.3) != text(temperature=1.0)
