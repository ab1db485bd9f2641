"""One token of the gated delta rule on a CPU. Its states are large, so they are updated in place, in three passes."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def delta_rule_step(over_states: Callable[..., Tensor], inputs: Sequence[Tensor], normalize: bool) -> Tensor:
    """Returns one token's output per row. `over_states` updates each row's [heads, key size, value size] state."""
    # query, key, value: [rows, heads, head size]; the decay's log and beta: [rows, heads]
    query, key, value, log_decay, beta = (tensor.float() for tensor in inputs)
    readers = torch.stack([key, query], 2).repeat_interleave(
        value.shape[1] // key.shape[1], 1
    )  # [rows, heads, 2, size]
    if normalize:
        readers *= (readers.square().sum(3, keepdim=True) + 1e-6).rsqrt()
    with torch.autocast("cpu", enabled=False):
        arguments = [readers, value[:, :, None], log_decay.exp()[..., None, None], beta[..., None, None]]
        correction, old_output = over_states(_update, arguments).unbind(2)
    overlap = readers.prod(2).sum(2, keepdim=True)  # Query times new key: [rows, heads, 1]
    return ((old_output + overlap * correction) * key.shape[2] ** -0.5).to(inputs[2].dtype)


def _update(states: Tensor, readers: Tensor, value: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
    """Updates `states` in place. Returns the value written and the query's prior read: [rows, heads, 2, size]."""
    read = readers @ states.mul_(decay)
    correction = read[:, :, :1].sub_(value).mul_(-beta)
    states.addcmul_(readers[:, :, :1].mT, correction)
    return read
