"""Expert parallelism: tokens travel to the worker that runs their expert, and no worker gathers a whole layer.

Experts are stored as any sharded weight is, in equal runs of rows over all workers. So checkpoints and the optimizer do
not depend on this setting. Neighbouring workers exchange tokens, and those at the same place in each such group pool
their experts.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.functional import pad

from surefoot.parallel.collectives import all_gather, all_to_all


class ExpertShard:
    """One worker's part of a layer's experts."""

    def __init__(self, expert_mesh: DeviceMesh, num_experts: int) -> None:
        self.peers = expert_mesh.get_group("ep")
        self.replicas = expert_mesh.get_group("replica")
        self.num_experts = num_experts
        self.stored = math.ceil(num_experts / expert_mesh.size())
        """How many experts each worker stores. The last worker may have fewer, or none."""
        self.num_local = self.stored * self.replicas.size()
        """How many experts each worker runs, padding included."""

    def local_weights(self, sharded: Any, dtype: torch.dtype) -> Tensor:
        """Gathers the weights of this worker's experts, [local experts, ...], from a sharded weight."""
        rows = sharded.to_local()
        if len(rows) < self.stored:
            rows = pad(rows, (0, 0) * (rows.ndim - 1) + (0, self.stored - len(rows)))
        if self.replicas.size() == 1:
            return rows.to(dtype)
        return all_gather(rows, self.replicas, dtype)

    def local_rows(self, whole: Tensor) -> Tensor:
        """Selects this worker's experts, [local experts, ...], from an unsharded tensor of [experts, ...]."""
        local = torch.arange(self.num_local, device=whole.device)
        ranks = local // self.stored * self.peers.size() + self.peers.rank()
        return whole[(ranks * self.stored + local % self.stored).clamp(max=self.num_experts - 1)]

    def run(self, experts: Callable[[Tensor, Tensor], Tensor], hidden: Tensor, chosen: Tensor) -> Tensor:
        """Dispatches tokens to their experts, and returns [tokens, k, width]. `experts` takes rows and local ids."""
        # hidden: [tokens, width], chosen: [tokens, k]
        num_peers = self.peers.size()
        ranks = chosen.flatten() // self.stored
        local_ids = ranks // num_peers * self.stored + chosen.flatten() % self.stored
        addresses = ranks % num_peers * self.num_local + local_ids
        order = addresses.argsort(stable=True)
        sent = addresses.new_zeros(num_peers * self.num_local).index_add_(0, addresses, torch.ones_like(addresses))
        received = torch.empty_like(sent)  # [peers x local experts]
        dist.all_to_all_single(received, sent, group=self.peers)
        sent_rows, received_rows = self._rows_by_peer(sent, received)

        rows = all_to_all(hidden[order // chosen.shape[1]], self.peers, sent_rows, received_rows)
        ids = torch.arange(self.num_local, device=hidden.device).repeat(num_peers)
        ids = ids.repeat_interleave(received, output_size=len(rows))
        # With one more row, a worker that got no token still joins every collective of the backward pass.
        outputs = experts(pad(rows, (0, 0, 0, 1)), pad(ids, (0, 1)))[:-1]
        outputs = all_to_all(outputs, self.peers, received_rows, sent_rows)
        return outputs[order.argsort()].unflatten(0, chosen.shape)

    def _rows_by_peer(self, sent: Tensor, received: Tensor) -> list[list[int]]:
        """Returns how many rows are sent to and received from each peer. This is a host sync."""
        return torch.stack([sent, received]).unflatten(1, (-1, self.num_local)).sum(2).tolist()
