import pytest
import torch

from rlhf.flags.groups import ModelFlags
from rlhf.pretrained.load import choose_dtype


@pytest.mark.parametrize(
    ("native", "asked", "chosen", "warns"),
    [
        (True, "auto", torch.bfloat16, False),
        (False, "auto", torch.float32, False),
        (True, "bfloat16", torch.bfloat16, False),
        (False, "bfloat16", torch.bfloat16, True),
        (False, "float32", torch.float32, False),
    ],
)
def test_the_compute_type(native, asked, chosen, warns, monkeypatch, capsys):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    assert choose_dtype(ModelFlags(torch_dtype=asked), torch.device("cpu")) == chosen
    assert ("emulate bfloat16" in capsys.readouterr().err) == warns
