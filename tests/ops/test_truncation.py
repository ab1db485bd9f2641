"""Top-k and top-p against transformers' own filters."""

import random
from dataclasses import replace

import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from surefoot import device
from surefoot.batch import Support
from surefoot.ops.head import Softmax, score_in_chunks
from surefoot.ops.truncation import kept_tokens
from surefoot.sampling.base import SamplingParams
from surefoot.sampling.sampler import RowParams, SamplerFeatures, sample


def plain_mask(logits, top_k, top_p):
    if top_k:
        logits = TopKLogitsWarper(top_k)(None, logits)
    if top_p < 1:
        logits = TopPLogitsWarper(top_p)(None, logits)
    return logits.isfinite()


@pytest.mark.parametrize("partial_sorts", [(), (2, 16)])
def test_each_row_keeps_what_its_own_settings_say(partial_sorts):
    rng = random.Random(0)
    torch.manual_seed(0)
    logits = torch.randn(200, 50) * torch.rand(200, 1) * 6
    top_k = [rng.choice([0, 0, 1, 2, 5, 16, 30, 50, 99]) for _ in logits]
    top_p = [rng.choice([1.0, 1.0, 0.01, 0.5, 0.9, 0.99]) for _ in logits]
    got = kept_tokens(logits.log_softmax(1), torch.tensor(top_k), torch.tensor(top_p), partial_sorts)
    expected = torch.cat([plain_mask(row[None], k, p) for row, k, p in zip(logits, top_k, top_p, strict=True)])
    assert torch.equal(got, expected)


@pytest.mark.parametrize(("top_k", "sorted_tokens"), [(5, 8), (20, 32), (99, 50), (0, 50)])
def test_a_gpu_sorts_no_more_tokens_than_top_k_can_keep(top_k, sorted_tokens, monkeypatch):
    monkeypatch.setitem(device.TUNING, "cpu", replace(device.TUNING["cpu"], sampler_partial_sorts=()))
    torch.manual_seed(0)
    settings = [(top_k, 0.9), (3, 1.0), (0, 1.0)] * 20
    params = [SamplingParams(seed, 1, top_k=k, top_p=p) for seed, (k, p) in enumerate(settings)]
    arguments = (torch.randn(60, 50), Softmax(), RowParams.of(params, torch.device("cpu")), torch.arange(60))
    features = SamplerFeatures.of(params)
    expected = sample(*arguments, features._replace(most_kept=0))
    widths = []
    monkeypatch.setattr(torch.Tensor, "topk", lambda rows, k, dim: widths.append(k) or torch.topk(rows, k, dim))
    torch.testing.assert_close(sample(*arguments, features), expected, rtol=0, atol=0)
    assert widths == [sorted_tokens]


@pytest.mark.parametrize("sampler_has_counted", [False, True])
def test_the_trainer_normalises_over_the_kept_tokens_and_the_target(sampler_has_counted, monkeypatch):
    tuning = replace(device.TUNING["cpu"], head_chunk_bytes=480, softmax_strip_logits=60, head_block_columns=13)
    monkeypatch.setitem(device.TUNING, "cpu", tuning)
    torch.manual_seed(0)
    hidden, weight = inputs = [torch.randn(shape, requires_grad=True) for shape in ((11, 8), (30, 8))]
    targets, pulls = torch.randint(30, (11,)), list(torch.randn(2, 11))
    logits = hidden @ weight.T / 2
    mask, num_kept = plain_mask(logits, 20, 0.8), None
    if sampler_has_counted:
        num_kept = torch.arange(1, 12)
        mask = logits.argsort(descending=True).argsort() < num_kept[:, None]
    assert not mask[range(11), targets].all()
    mask[range(11), targets] = True
    plain = torch.distributions.Categorical(logits=logits.masked_fill(~mask, -1e9))
    expected = plain.log_prob(targets), plain.entropy()
    softmax = Softmax(temperature=2.0, top_k=20, top_p=0.8)
    got = score_in_chunks(hidden, weight, None, targets, softmax, torch.float32, Support(num_kept))
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(torch.autograd.grad(got, inputs, pulls), torch.autograd.grad(expected, inputs, pulls))
