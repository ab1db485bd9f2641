"""Finds the tokens that LoRA cannot teach a model to write, because the head cannot tell them from other tokens.

Pretraining leaves the rows of all tokens that it never saw nearly equal. Their logits then rise and fall together,
whatever the layers below learn.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

TWIN_DISTANCE = 0.1
"""The distance within which rows count as equal, as a share of a typical row's distance from the mean.
`<|im_end|>` has 0.02 in SmolLM2, and 0.2 in its Instruct model."""
ROWS_AT_ONCE = 8192


@torch.no_grad()
def tokens_with_twins(head: Tensor, token_ids: Sequence[int]) -> list[int]:
    """Returns those of `token_ids` whose row in the LM `head`, [vocabulary, hidden size], nearly equals another row."""
    ids = torch.tensor(token_ids, device=head.device)  # [tokens]
    own = head[ids].float()  # [tokens, hidden size]
    blocks = head.split(ROWS_AT_ONCE)
    mean = torch.stack([block.float().sum(0) for block in blocks]).sum(0) / len(head)  # [hidden size]
    points = torch.cat([mean[None], own])  # [1 + tokens, hidden size]
    exactly = "donot_use_mm_for_euclid_dist"
    distances = torch.cat([torch.cdist(block.float(), points, compute_mode=exactly) for block in blocks])
    typical = distances[:, 0].median()
    # A row is always near itself.
    neighbours = (distances[:, 1:] <= TWIN_DISTANCE * typical).sum(0) - 1  # [tokens]
    return ids[neighbours > 0].tolist()
