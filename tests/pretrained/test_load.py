import pytest
import torch
import transformers as hf

from rlhf.flags.groups import ModelFlags
from rlhf.pretrained import load_policy

ZEN_3 = {"cpu_name": "AMD EPYC 7763"}
ZEN_4 = {"cpu_name": "AMD EPYC 9654", "avx512_bf16": True}
XEON = {"cpu_name": "Intel Xeon", "avx512_bf16": True}


@pytest.mark.parametrize(
    ("cpu", "asked", "chosen", "warns"),
    [
        (ZEN_4, "auto", torch.bfloat16, False),
        (ZEN_3, "auto", torch.float32, False),
        (XEON, "auto", torch.float32, False),
        (XEON | {"amx_bf16": True}, "auto", torch.bfloat16, False),
        (ZEN_4, "bfloat16", torch.bfloat16, False),
        (ZEN_3, "bfloat16", torch.bfloat16, True),
        (ZEN_3, "float32", torch.float32, False),
    ],
)
def test_the_compute_type(cpu, asked, chosen, warns, saved, monkeypatch, capsys):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: cpu)
    args = ModelFlags(model_name_or_path=str(saved()), torch_dtype=asked, device="cpu")
    assert load_policy(args, hf.AutoTokenizer.from_pretrained(saved())).dtype == chosen
    assert capsys.readouterr().err.count("as slow") == warns
