"""The chunked divergence against its plain twin."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import linear
from torch.utils._python_dispatch import TorchDispatchMode

from surefoot.batch import ALL_TOKENS
from surefoot.device import tuning_for
from surefoot.ops.divergence import TeacherOutput, divergence, score_against, score_against_in_chunks
from surefoot.ops.head import Softmax


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.numel())
        return result


@pytest.mark.parametrize("kind", ["reverse", "forward", "js"])
def test_chunks_change_nothing_and_hold_no_logits_for_all_tokens(kind, monkeypatch):
    small = replace(
        tuning_for(torch.device("cpu")), head_chunk_bytes=8000, head_block_columns=32, softmax_strip_logits=1200
    )
    for module in ("head", "divergence"):
        monkeypatch.setattr(f"surefoot.ops.{module}.tuning_for", lambda device: small)
    torch.manual_seed(0)
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((101, 6), (90, 6), (90,))]
    targets = torch.randint(80, (101,))
    banned = torch.arange(80, 90)
    softmax = Softmax(0.5, 9.0, 0.8, banned, top_k=30)
    teacher = TeacherOutput(torch.randn(101, 4), torch.randn(85, 4), None, Softmax(banned=banned), kind)
    weights = torch.randn(3, 101)

    expected = torch.stack(score_against(linear(*leaves), targets, ALL_TOKENS, softmax, teacher))
    with LargestTensor() as largest:
        got = torch.stack(score_against_in_chunks(*leaves, targets, ALL_TOKENS, softmax, teacher, torch.float32))
        gradients = torch.autograd.grad(got, leaves, weights)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, leaves, weights), atol=1e-4, rtol=1e-4)
    assert largest.size < 1000


@pytest.mark.parametrize("kind", ["reverse", "forward", "js"])
def test_equal_distributions_give_exactly_nothing_and_far_ones_stay_finite(kind):
    logits = torch.tensor([[0.3, -1.7, 2.9], [200.0, 0.0, -200.0]], requires_grad=True)
    for teacher_logits, is_zero in ((logits, True), (-logits, False)):
        value = divergence(logits.log_softmax(1), teacher_logits.detach().log_softmax(1), kind).sum()
        (gradient,) = torch.autograd.grad(value, logits)
        assert value.isfinite() and gradient.isfinite().all()
        assert (value == 0) == (not gradient.any()) == is_zero
