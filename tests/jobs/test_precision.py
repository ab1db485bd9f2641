"""Which processors `precision=auto` gives bf16."""

import pytest
import torch
from tiny import trainer_for

from surefoot import device

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("name", "features", "has_it", "is_faster"),
    [
        ("AMD EPYC", ["avx2"], False, False),
        ("AMD EPYC", ["avx512_bf16"], True, True),
        ("AMD EPYC", ["avx512_bf16", "avx512_fp16"], True, True),
        ("Intel Xeon", ["avx512_f"], False, False),
        ("Intel Xeon", ["avx512_bf16", "avx512_fp16", "amx_bf16"], True, True),
        ("Intel Xeon", ["avx512_bf16", "avx512_fp16"], True, False),
        ("Neoverse V1", ["bf16"], True, True),
    ],
)
def test_bf16_counts_as_fast_unless_a_xeon_hides_its_amx(monkeypatch, name, features, has_it, is_faster):
    capabilities = {"cpu_name": name} | dict.fromkeys(features, True)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert device.has_bf16(CPU) == has_it
    assert device.has_fast_bf16(CPU) == is_faster


def test_fp32_products_are_exact_whatever_the_process_had_set(llama):
    torch.set_float32_matmul_precision("high")  # As TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=1 leaves it.
    torch.backends.cudnn.allow_tf32 = True
    with trainer_for(llama, "sft") as trainer:
        assert trainer.policy.is_packed
        assert not torch.backends.cuda.matmul.allow_tf32 and not torch.backends.cudnn.allow_tf32
