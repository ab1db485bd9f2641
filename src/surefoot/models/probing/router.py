"""Decides whether a model can have what the settings for a mixture of experts ask for."""

import torch

from surefoot.config import Config
from surefoot.errors import InputError, log
from surefoot.models.backbone import Backbone
from surefoot.models.moe.experts import expert_weights
from surefoot.models.padded import forward_rows
from surefoot.models.probing.probe import probe_input
from surefoot.models.shapes import experts_per_token, fused_expert_weights, layer_configs


def router_weight(backbone: Backbone, weight: float, given: str) -> float:
    """Returns the load-balancing loss's weight, refusing one with no effect. All workers call this together."""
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


def replays_experts(backbone: Backbone, config: Config) -> bool:
    asked = config.rollout.replay_experts
    reason = None
    if not backbone.num_experts:
        reason = f"{config.model} is no mixture of experts"
    elif not backbone.capabilities.routing:
        reason = f"the routers of {config.model} cannot be followed"
    elif config.rollout.engine not in ("auto", "native"):
        reason = "only the native engine records them"
    if asked and reason:
        raise InputError(f"rollout.replay_experts would do nothing, because {reason}. Remove it.")
    if asked is None:
        return reason is None and config.precision == "bf16"
    return asked


def check_expert_parallelism(backbone: Backbone, asked: int, given: str) -> None:
    if asked == 1:
        return
    if not expert_weights(backbone):
        raise InputError(f"parallel.experts={asked} would do nothing: {given} has no grouped experts. Remove it.")
    mesh = backbone.placement.expert_mesh
    size = mesh["ep"].size() if mesh else 1
    if size != asked:
        log.warning(f"parallel.experts={asked} does not divide the workers, so experts are divided over {size}.")


@torch.no_grad()
def _gives_router_logits(backbone: Backbone) -> bool:
    given = probe_input(backbone)
    output = backbone(lambda: forward_rows(backbone, given, given.sequences, router=True))
    backbone.drop_gathered()
    return output.router_logits is not None
