"""A length that the user chose, in any way, is kept if it fits, and never lowered in silence."""

from dataclasses import dataclass

import pytest

from examples import train_distill
from rlhf.data import load_data, resolve
from rlhf.data.prompts import prompt_encoder
from rlhf.data.settings import fit_lengths
from rlhf.flags import GenerativeFlags, InferenceFlags, RolloutFlags
from rlhf.messages import UserError


@dataclass
class Edited(GenerativeFlags):
    max_prompt_length: int | None = 900


def test_a_chosen_prompt_length(capsys):
    for args in (Edited(), GenerativeFlags(max_prompt_length=900)):
        fit_lengths(args, 2048)
        assert args.max_prompt_length == 900 and not capsys.readouterr().err
    fit_lengths(args := Edited(), 800)
    assert (args.max_length, args.max_prompt_length) == (800, 400)
    assert "--max_prompt_length goes from 900 to 400" in capsys.readouterr().err
    with pytest.raises(UserError, match="900 does not fit"):  # as on a command line
        fit_lengths(GenerativeFlags(max_prompt_length=900), 800)


def test_our_own_default_leaves_half_for_the_answer():
    fit_lengths(args := RolloutFlags(), 300, trains_on_samples=True)
    assert (args.max_prompt_length, args.max_new_tokens) == (150, 150)


def test_a_saved_models_settings_yield_to_the_constructors(train):
    folder = str(train("sft", top_k=7))
    prompt_encoder(left := InferenceFlags(model_name_or_path=folder))
    prompt_encoder(chosen := InferenceFlags(model_name_or_path=folder, top_k=3))
    assert (left.top_k, chosen.top_k) == (7, 3)


def test_every_script_that_trains_on_samples_fits_them(saved):
    settings = {"model_name_or_path": saved(), "train_file": [{"prompt": "a"}], "max_length": 64}
    args = resolve(train_distill.Args(teacher_name_or_path=saved(), **settings))
    assert (args.max_prompt_length, args.max_new_tokens) == (32, 32)
    with pytest.raises(UserError, match="trains_on_samples = True"):
        load_data(resolve(GenerativeFlags(**settings)), "prompts")
