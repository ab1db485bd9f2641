"""Finds the layer at which a model's output stops being finite."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from surefoot.groups import Group
from surefoot.models.model import Model
from surefoot.models.padded import forward_rows
from surefoot.packing.pack import pack_sequences
from surefoot.packing.tree import TokenSequence


@torch.no_grad()
def explain_overflow(model: Model, group: Group, feeds_last_token: bool) -> str:
    """Runs a group's first trajectory, and says which layer gives NaN or inf and what to try. All workers call this."""
    trajectory = group.trajectories[0]
    layer = None
    with model.unsharded() as unsharded:
        for path in trajectory.paths():
            tokens = np.concatenate([group.prompt, trajectory.tokens[path]])
            if not feeds_last_token:
                tokens = tokens[:-1]
            images = [*group.images, *trajectory.images_along(path, len(group.prompt))]
            layer = layer or _first_nonfinite_layer(unsharded, TokenSequence(tokens, images))
    finding = "Its layers are finite."
    if layer is not None:
        finding = f"The first layer whose output is not finite is {layer}."
    if model.backbone.placement.dtype != torch.float32:
        return f"{finding} Try precision=fp32, or a lower optim.lr."
    return f"{finding} Check the model's weights, or lower optim.lr."


def _first_nonfinite_layer(model: Model, sequence: TokenSequence) -> str | None:
    backbone = model.backbone
    model_input = pack_sequences([sequence], backbone.device)
    nonfinite: list[str] = []

    def check_output(name: str, module: nn.Module, inputs: object, output: object) -> None:
        if isinstance(output, tuple):
            output = output[0]
        if isinstance(output, Tensor) and not output.isfinite().all():
            nonfinite.append(name)

    def forward() -> None:
        plain_head = backbone.capabilities.plain_head
        output = forward_rows(backbone, model_input, model_input.sequences, logits=not (model.head or plain_head))
        if plain_head and not model.head:
            backbone.lm.get_output_embeddings()(output.states[-1:])

    if backbone.vision:
        backbone.vision.clear_cache()  # So that the tower runs, and is checked.
    hooks = [module.register_forward_hook(partial(check_output, name)) for name, module in backbone.lm.named_modules()]
    try:
        model.run(forward)
    finally:
        for hook in hooks:
            hook.remove()
    return next(iter(nonfinite), None)
