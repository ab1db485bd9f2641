"""ORPO: likelihood on the better reply, plus a preference loss on the odds. It needs no reference model."""

import torch
from torch.nn.functional import logsigmoid

from surefoot.algorithms.preference import BradleyTerry


class Orpo(BradleyTerry):
    encoding = "preference"  # Each reply's own tokens are scored.

    def loss(self, batch, scores):
        mean = batch.sum_by_completion(scores.values) / batch.lengths
        log_odds = mean - torch.log1p(-mean.exp().clamp(max=1 - 1e-6))
        better, worse = batch.pairs.T
        lead = log_odds[better] - log_odds[worse]
        losses = -mean[better] - self.config.loss.beta * logsigmoid(lead)
        return losses.sum(), {"accuracy": (lead > 0).float()}
