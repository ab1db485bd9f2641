"""Updates one role's fp32 weights, sharded or not. Its state is a flat mapping, the same for any number of workers."""

import math
import re
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from surefoot.config.sections import Optim
from surefoot.device import is_gpu
from surefoot.parallel.shard import full_tensor, is_sharded, local_tensor, shard_like
from surefoot.parallel.world import World

_GOLDEN_STEP = 25_033
"""About 2**16 over the squared golden ratio, so that any run of its multiples is spread evenly over 16 bits."""


def lr_scale_at(settings: Optim, step: int, steps: int) -> float:
    """Returns the learning rate's multiplier at `step`, counted from 1. By default it is never 0."""
    warmup = settings.warmup
    if warmup < 1:
        warmup = math.ceil(warmup * steps)
    if step <= warmup and settings.warmup_from_zero:
        return (step - 1) / warmup
    if step <= warmup:
        return step / warmup
    progress = (step - 1 - warmup) / (steps - warmup)
    if settings.schedule == "linear":
        return 1 - progress
    if settings.schedule == "cosine":
        return (1 + math.cos(math.pi * progress)) / 2
    return 1.0


def undecayed(weights: Mapping[str, nn.Parameter], patterns: Sequence[str], model: nn.Module | None) -> set[str]:
    """Returns the names of the weights that `optim.no_decay` picks, by their own name or by their module's class."""
    in_named_class: set[int] = set()
    if model is not None:
        for module in model.modules():
            if any(kind.__name__ in patterns for kind in type(module).__mro__):
                in_named_class.update(map(id, module.parameters()))
    names = set()
    for name, weight in weights.items():
        if id(weight) in in_named_class or any(re.search(pattern, name.lower()) for pattern in patterns):
            names.add(name)
    return names


class Optimizer:
    def __init__(
        self,
        weights: Mapping[str, nn.Parameter],
        settings: Optim,
        lr: float,
        world: World,
        model: nn.Module | None = None,
    ) -> None:
        self.weights = weights
        self.settings = settings
        self.lr = lr
        self.world = world
        self.decays = dict.fromkeys(weights, settings.weight_decay)
        self.decays |= dict.fromkeys(undecayed(weights, settings.no_decay, model), 0.0)
        self.sharded = any(map(is_sharded, weights.values()))
        # On a CPU, gradients made anew in each step would lie scattered among the activations, and splinter the heap.
        self.keeps_gradients = not is_gpu(world.device) and not self.sharded
        self.updates = 0
        self.last_lr = 0.0
        """The rate of the last update."""
        self.moments: dict[str, Tensor] = {}
        for name, weight in weights.items():
            if settings.name == "adamw":
                self.moments[f"mean/{name}"] = torch.zeros_like(weight)
                self.moments[f"square/{name}"] = torch.zeros_like(weight)
            elif weight.ndim < 2:
                self.moments[f"square/{name}"] = torch.zeros(weight.shape, device=world.device)
            else:
                self.moments[f"rows/{name}"] = torch.zeros(weight.shape[:-1], device=world.device)
                self.moments[f"columns/{name}"] = torch.zeros(*weight.shape[:-2], weight.shape[-1], device=world.device)
        self.zero_grad()

    def zero_grad(self) -> None:
        """Resets the gradients for the next step."""
        if not self.keeps_gradients:
            self.free_grads()
            return
        for weight in self.weights.values():
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            else:
                weight.grad.zero_()

    def free_grads(self) -> None:
        """Frees the gradients' memory for the sampler."""
        if self.keeps_gradients:
            return
        for weight in self.weights.values():
            weight.grad = None

    def _gradients(self) -> list[Tensor]:
        """Returns this worker's shard of each gradient, with zeros for a weight that has none."""
        gradients = []
        for weight in self.weights.values():
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            gradients.append(local_tensor(weight.grad))
        return gradients

    def reduce(self) -> float:
        """Sums the gradients across workers, unless FSDP has, and returns the global gradient norm."""
        gradients = self._gradients()
        if not self.sharded:
            self.world.all_reduce_each(gradients)
        if is_gpu(gradients[0].device):  # A few kernels for all. On a CPU a long norm is inexact, so rows go apart.
            squared_norms = torch.stack(torch._foreach_norm(gradients)).square()  # [weights]
        else:
            squared_norms = torch.stack([gradient.norm(dim=-1).square().sum() for gradient in gradients])
        squared_norm = squared_norms.double().sum().to(self.world.device)
        if self.sharded:
            return math.sqrt(self.world.all_reduce(squared_norm))
        return math.sqrt(squared_norm)

    @torch.no_grad()
    def step(self, norm: float, lr_scale: float) -> None:
        if self.settings.clip and norm > self.settings.clip:
            torch._foreach_mul_(self._gradients(), self.settings.clip / norm)
        lr = self.lr * lr_scale
        if self.settings.name == "adamw":
            for decay in set(self.decays.values()):
                self._adamw(lr, decay)
        else:
            self._adafactor(lr)
        self.updates += 1
        self.last_lr = lr

    @torch.no_grad()
    def rescale(self, lr: float) -> None:
        """Moves the weights to where the last update would have put them at this rate. Its gradients must remain."""
        if math.isclose(lr, self.last_lr):
            return
        further = lr - self.last_lr
        self.last_lr = lr
        beta1, beta2 = self.settings.betas
        root_bias = math.sqrt(1 - beta2**self.updates)
        for name, weight in self.weights.items():
            shard = local_tensor(weight)
            if self.decays[name]:
                shard.mul_(1 - further * self.decays[name])
            if self.settings.name == "adamw":
                mean = local_tensor(self.moments[f"mean/{name}"])
                root = local_tensor(self.moments[f"square/{name}"]).sqrt().add_(self.settings.eps * root_bias)
                shard.addcdiv_(mean, root, value=-further * root_bias / (1 - beta1**self.updates))
            else:
                shard.sub_(shard_like(self._adafactor_update(name, full_tensor(weight.grad)), weight), alpha=further)

    @torch.no_grad()
    def dither(self) -> None:
        """Spreads each matrix's weights evenly over the fp32 values that round to the same bf16 value as they do.

        A pretrained model's weights lie on bf16's values, so a pass in bf16 would round its first updates away. After
        this, an update of a hundredth of the spacing takes one weight in a hundred to the next value.
        """
        for weight in self.weights.values():
            if weight.ndim < 2:
                continue
            shard = local_tensor(weight)  # [..., columns]
            shard.copy_(shard.bfloat16())
            bits = shard.view(torch.int32)  # [..., columns]: bf16 has the upper 16
            columns = torch.arange(shard.shape[-1], dtype=torch.int32, device=shard.device)  # [columns]
            # Only rows are sharded, so an offset that follows from value and column is the same on any workers.
            offsets = ((bits >> 16) + columns) * _GOLDEN_STEP % (2**16 - 1) - (2**15 - 1)  # [..., columns]
            bits += offsets * (shard != 0)  # Just under a zero's bits are a NaN's.

    def _adamw(self, lr: float, decay: float) -> None:
        """Takes an AdamW step on this worker's shards of the weights that have this weight decay."""
        params = []
        grads = []
        exp_avgs = []
        exp_avg_sqs = []
        state_steps = []
        for name, weight in self.weights.items():
            shard = local_tensor(weight)
            if not shard.numel() or self.decays[name] != decay:
                continue
            params.append(shard)
            grads.append(local_tensor(weight.grad))
            exp_avgs.append(local_tensor(self.moments[f"mean/{name}"]))
            exp_avg_sqs.append(local_tensor(self.moments[f"square/{name}"]))
            state_steps.append(shard.new_full((), self.updates))
        adamw(
            params,
            grads,
            exp_avgs,
            exp_avg_sqs,
            max_exp_avg_sqs=[],
            state_steps=state_steps,
            fused=True,
            amsgrad=False,
            beta1=self.settings.betas[0],
            beta2=self.settings.betas[1],
            lr=lr,
            weight_decay=decay,
            eps=self.settings.eps,
            maximize=False,
        )

    def _adafactor(self, lr: float) -> None:
        """Takes an Adafactor step with a given rate and no momentum. Library versions fail on sharded weights."""
        one_minus_beta2 = (self.updates + 1) ** -0.8
        for name, weight in self.weights.items():
            gradient = full_tensor(weight.grad)
            square = gradient.square() + 1e-30
            if weight.ndim < 2:
                self.moments[f"square/{name}"].lerp_(square, one_minus_beta2)
            else:
                self.moments[f"rows/{name}"].lerp_(square.mean(-1), one_minus_beta2)
                self.moments[f"columns/{name}"].lerp_(square.mean(-2), one_minus_beta2)
            update = self._adafactor_update(name, gradient)
            local_tensor(weight).mul_(1 - lr * self.decays[name]).sub_(shard_like(update, weight), alpha=lr)

    def _adafactor_update(self, name: str, gradient: Tensor) -> Tensor:
        if gradient.ndim < 2:
            update = gradient * self.moments[f"square/{name}"].rsqrt()
        else:
            rows = self.moments[f"rows/{name}"]
            row_scale = (rows / rows.mean(-1, keepdim=True)).rsqrt()[..., None]  # [..., rows, 1]
            column_scale = self.moments[f"columns/{name}"].rsqrt()[..., None, :]  # [..., 1, columns]
            update = gradient * row_scale * column_scale
        return update.div_(update.square().mean().sqrt().clamp(min=1.0))
