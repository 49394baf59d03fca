"""A length that the user chose, in any way, is kept if it fits, and never lowered in silence."""

from dataclasses import dataclass

import pytest

from rlhf.data.prompts import prompt_encoder
from rlhf.data.setup import fit_lengths
from rlhf.flags import GenerativeFlags, InferenceFlags, RolloutFlags


@dataclass
class Edited(GenerativeFlags):
    max_prompt_length: int | None = 900


@pytest.mark.parametrize("make", [Edited, lambda: GenerativeFlags(max_prompt_length=900)])
def test_a_chosen_prompt_length(make, capsys):
    fit_lengths(args := make(), 2048)
    assert args.max_prompt_length == 900 and not capsys.readouterr().err
    fit_lengths(args := make(), 800)
    assert (args.max_length, args.max_prompt_length) == (800, 400)
    assert "--max_prompt_length goes from 900 to 400" in capsys.readouterr().err


def test_our_own_default_leaves_half_for_the_answer():
    fit_lengths(args := RolloutFlags(), 300, trains_on_samples=True)
    assert (args.max_prompt_length, args.max_new_tokens) == (150, 150)


def test_a_saved_models_settings_yield_to_the_constructors(train):
    folder = str(train("sft", top_k=7))
    prompt_encoder(left := InferenceFlags(model_name_or_path=folder))
    prompt_encoder(chosen := InferenceFlags(model_name_or_path=folder, top_k=3))
    assert (left.top_k, chosen.top_k) == (7, 3)
