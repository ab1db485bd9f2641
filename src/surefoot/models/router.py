"""Decides whether a model can have the load-balancing loss that `loss.router` asks for."""

import torch

from surefoot.errors import InputError
from surefoot.models.backbone import Backbone
from surefoot.models.padded import forward_rows
from surefoot.models.probe import probe_input
from surefoot.models.shapes import experts_per_token, fused_expert_weights, layer_configs


def router_weight(backbone: Backbone, weight: float, given: str) -> float:
    """The weight to train with. One that could not take effect is refused. All workers call this together."""
    if not weight:
        return 0.0
    config = backbone.text_config
    own_weight = getattr(config, "router_aux_loss_coef", None)
    counted = any(experts_per_token(layer) for layer in layer_configs(config))
    if own_weight is not None and counted and _gives_router_logits(backbone):
        return weight
    if weight == own_weight:
        return 0.0  # The default, from a config that names a weight which its model does not use.
    if not fused_expert_weights(backbone.lm):
        reason = "it is no mixture of experts"
    elif own_weight is None:
        reason = "its experts are not balanced by such a loss (its config has no router_aux_loss_coef)"
    else:
        reason = "transformers does not give its routers' logits"
    raise InputError(f"loss.router={weight} would do nothing for {given}, because {reason}. Set loss.router=0.")


@torch.no_grad()
def _gives_router_logits(backbone: Backbone) -> bool:
    given = probe_input(backbone)
    output = backbone(lambda: forward_rows(backbone, given, given.sequences, router=True))
    backbone.reshard()
    return output.router_logits is not None
