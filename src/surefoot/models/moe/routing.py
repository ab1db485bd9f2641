"""Records which experts a pass's routers choose, and makes them choose those that the sampler chose.

Families score and normalise in many ways, but each ends by taking a top-k over its experts. That one call is replaced.
"""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from surefoot.models.pass_state import holding, pass_variable
from surefoot.models.shapes import experts_per_token, is_fused_experts, layer_configs

_ROUTING = pass_variable("routing")


class Routing:
    """The experts that the routers choose in one pass, and any that are replayed in their place."""

    def __init__(self, tokens: Tensor | None = None, replayed: Tensor | None = None) -> None:
        """Records one pass's MoE routing, and forces the experts `replayed`, [places, routers, k], at `tokens`."""
        self.tokens = tokens
        self.replayed = replayed
        self.own_choices: dict[int, Tensor] = {}  # [tokens, k], by router

    def chosen(self) -> Tensor:
        """Returns the experts that the routers chose, or would have without replay: [tokens, routers, k]."""
        return torch.stack([self.own_choices[router] for router in sorted(self.own_choices)], 1)

    def choose(self, router: int, own: Tensor) -> Tensor:
        self.own_choices[router] = own
        if self.tokens is None or self.replayed is None or not len(self.tokens):
            return own
        # Siblings share a place. All of its experts must come from one of them.
        places = torch.arange(len(self.tokens), device=own.device)
        source = own.new_full((len(own),), -1).scatter_reduce_(0, self.tokens, places, "amax")  # [tokens]
        return torch.where(source[:, None] >= 0, self.replayed[source, router], own)


def using_routing(routing: Routing | None) -> AbstractContextManager[None]:
    return holding({_ROUTING: routing})


def num_experts(decoder: nn.Module) -> int:
    """Returns the number of experts in each layer that has fused experts, or 0."""
    return max(
        (getattr(module, "num_experts", 0) for module in decoder.modules() if is_fused_experts(module)), default=0
    )


def watch_routers(decoder: Any) -> int:
    """Patches a decoder's MoE routers to record and replay their choice of experts, and returns their number."""
    experts = num_experts(decoder)
    if not experts:
        return 0
    k = max(map(experts_per_token, layer_configs(decoder.config)))
    routers = [module for module in decoder.modules() if _takes_top_k(module)]
    for index, router in enumerate(routers):
        router.forward = partial(_route, router, index, (experts, k))
    return len(routers)


def _takes_top_k(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "topk" in code.co_names


def _route(router: nn.Module, index: int, sizes: tuple[int, int], *inputs: Any, **options: Any) -> Any:
    routing = _ROUTING.get()
    if routing is None:
        return type(router).forward(router, *inputs, **options)
    with _TopK(partial(routing.choose, index), sizes):
        return type(router).forward(router, *inputs, **options)


class _TopK(TorchFunctionMode):
    def __init__(self, choose: Callable[[Tensor], Tensor], sizes: tuple[int, int]) -> None:
        super().__init__()
        self.choose = choose
        self.sizes = sizes
        """The number of experts, and how many a token takes. A top-k of other sizes picks groups of experts."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func not in (torch.topk, Tensor.topk):
            return result
        scores = args[0]
        if scores.ndim != 2 or (scores.shape[1], result.indices.shape[1]) != self.sizes:
            return result
        indices = self.choose(result.indices)
        return torch.return_types.topk((scores.gather(1, indices), indices))
