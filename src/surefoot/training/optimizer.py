"""Updates one role's fp32 weights, sharded or not. Its state is a flat mapping, the same for any number of workers."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from surefoot.config.schema import Optim
from surefoot.parallel.shard import is_sharded, local, part_like, whole
from surefoot.parallel.world import World


def schedule(settings: Optim, step: int, steps: int) -> float:
    """The share of the learning rate at `step`, counted from 1. It is never 0, so that no step is wasted."""
    if step <= settings.warmup:
        return step / settings.warmup
    done = (step - 1 - settings.warmup) / (steps - settings.warmup)
    return {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[settings.schedule]


class Optimizer:
    def __init__(self, weights: Mapping[str, nn.Parameter], settings: Optim, lr: float, world: World) -> None:
        self.weights, self.settings, self.lr, self.world = weights, settings, lr, world
        self.sharded = any(map(is_sharded, weights.values()))
        # On a CPU, gradients made anew in each step would lie scattered among the activations, and splinter the heap.
        self.keeps_gradients = world.device.type == "cpu" and not self.sharded
        self.updates = 0
        self.moments: dict[str, Tensor] = {}
        for name, weight in weights.items():
            if settings.name == "adamw":
                self.moments |= {f"{kind}/{name}": torch.zeros_like(weight) for kind in ("mean", "square")}
            elif weight.ndim < 2:
                self.moments[f"square/{name}"] = torch.zeros(weight.shape, device=world.device)
            else:
                self.moments[f"rows/{name}"] = torch.zeros(weight.shape[:-1], device=world.device)
                self.moments[f"columns/{name}"] = torch.zeros(*weight.shape[:-2], weight.shape[-1], device=world.device)
        self.clear()

    def clear(self) -> None:
        self.release()
        for weight in self.weights.values() if self.keeps_gradients else ():
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad.zero_()

    def release(self) -> None:
        """Frees the gradients' memory for the sampler."""
        for weight in () if self.keeps_gradients else self.weights.values():
            weight.grad = None

    def _gradients(self) -> list[Tensor]:
        for weight in self.weights.values():
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        return [local(weight.grad) for weight in self.weights.values()]

    def reduce(self) -> float:
        """Sums the workers' gradients, unless FSDP has, and returns the norm."""
        gradients = self._gradients()
        if not self.sharded:
            self.world.sum_each(gradients)
        squares = torch.stack([gradient.square().sum() for gradient in gradients]).double().sum().to(self.world.device)
        return math.sqrt(self.world.sum(squares) if self.sharded else squares)

    @torch.no_grad()
    def step(self, norm: float, share: float) -> None:
        if self.settings.clip and norm > self.settings.clip:
            torch._foreach_mul_(self._gradients(), self.settings.clip / norm)
        (self._adamw if self.settings.name == "adamw" else self._adafactor)(self.lr * share)
        self.updates += 1

    def _adamw(self, lr: float) -> None:
        held = {name: weight for name, weight in self.weights.items() if local(weight).numel()}
        adamw(
            [local(weight) for weight in held.values()],
            [local(weight.grad) for weight in held.values()],
            [local(self.moments[f"mean/{name}"]) for name in held],
            [local(self.moments[f"square/{name}"]) for name in held],
            [],
            [local(weight).new_full((), self.updates) for weight in held.values()],
            fused=True,
            amsgrad=False,
            beta1=self.settings.betas[0],
            beta2=self.settings.betas[1],
            lr=lr,
            weight_decay=self.settings.weight_decay,
            eps=1e-8,
            maximize=False,
        )

    def _adafactor(self, lr: float) -> None:
        """With a given learning rate and no momentum. The libraries' versions do not work on sharded weights."""
        fresh = (self.updates + 1) ** -0.8
        for name, weight in self.weights.items():
            gradient = whole(weight.grad)
            square = gradient.square() + 1e-30
            if weight.ndim < 2:
                update = gradient * self.moments[f"square/{name}"].lerp_(square, fresh).rsqrt()
            else:
                rows = self.moments[f"rows/{name}"].lerp_(square.mean(-1), fresh)
                columns = self.moments[f"columns/{name}"].lerp_(square.mean(-2), fresh)
                update = (
                    gradient * (rows / rows.mean(-1, keepdim=True)).rsqrt()[..., None] * columns.rsqrt()[..., None, :]
                )
            update /= update.square().mean().sqrt().clamp(min=1.0)
            local(weight).mul_(1 - lr * self.settings.weight_decay).sub_(part_like(update, weight), alpha=lr)
