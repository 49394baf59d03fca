import json

import torch
from transformers import AutoModelForCausalLM

from tests.course.pages import NOTEBOOK, cells


def test_it_is_a_version_4_notebook_that_shows_its_outputs():
    notebook = json.loads(NOTEBOOK.read_text(encoding="utf-8"))
    assert (notebook["nbformat"], notebook["nbformat_minor"]) == (4, 5)
    assert len({cell["id"] for cell in notebook["cells"]}) == len(notebook["cells"])
    for cell in notebook["cells"]:
        assert {"metadata", "source"} <= cell.keys()
        if cell["cell_type"] == "code":
            assert cell["execution_count"]
            assert cell["outputs"] or "show()" not in "".join(cell["source"])
            assert all(output.get("name", "stdout") == "stdout" for output in cell["outputs"])


def test_every_stage_trains_a_tiny_model(saved, tmp_path):
    imports, settings, *rest = cells("code")
    names = {}
    exec(imports + "\n" + settings, names)
    smaller = {"MODEL": saved(), "OUTPUT": tmp_path, "SFT_STEPS": 4, "PPO_STEPS": 2}
    assert smaller.keys() <= names.keys()
    names |= smaller
    for cell in rest:
        exec(cell, names)

    start, result = map(AutoModelForCausalLM.from_pretrained, (saved(), tmp_path))
    ids = torch.tensor([names["encode"]("The film was", names["positive"][0]).ids])
    assert result(ids, labels=ids).loss < start(ids, labels=ids).loss
    assert names["stats"]["margin"] > 0  # the reward model prefers the positive reviews
    assert names["log_ratio"].abs().max() > 1e-5  # PPO has moved the policy from the reference
