"""One matrix product for rows that each belong to an expert, with that expert's low-rank update."""

from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import grouped_mm, pad

ALIGN = 8
"""The multiple that matrix widths are padded to, since the kernels need rows of a multiple of 16 bytes."""


class LowRank(NamedTuple):
    """An update of a stack of matrices by `left @ right`."""

    left: Tensor  # [experts, rows, rank]
    right: Tensor  # [experts, rank, columns]

    def transposed(self) -> "LowRank":
        return LowRank(self.right.mT, self.left.mT)


def grouped_product(rows: Tensor, weights: Tensor, ends: Tensor, update: LowRank | None = None) -> Tensor:
    """Multiplies each expert's `rows`, which stop at its `ends`, by its `weights` [experts, inputs, outputs]."""
    output = _product(rows, weights, ends)
    if update is None:
        return output
    left, right = (factor.to(rows.dtype).contiguous() for factor in update)
    return output + _product(_product(rows, left, ends), right, ends)


def _product(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    _, inputs, outputs = weights.shape
    if not (inputs % ALIGN or outputs % ALIGN):
        return grouped_mm(rows, weights, offs=ends)
    rows = pad(rows, (0, -inputs % ALIGN))
    weights = pad(weights, (0, -outputs % ALIGN, 0, -inputs % ALIGN))
    return grouped_mm(rows, weights, offs=ends)[:, :outputs]
