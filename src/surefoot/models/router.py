"""Decides whether a model can have the load-balancing loss that `loss.router` asks for."""

import torch

from surefoot.errors import InputError
from surefoot.models.network import Network
from surefoot.models.probe import probe_batch
from surefoot.models.shapes import experts_per_token, fused_expert_weights, layer_configs


def router_weight(network: Network, weight: float, given: str) -> float:
    """The weight to train with. One that could not take effect is refused. All workers call this together."""
    if not weight:
        return 0.0
    config = network.text_config
    own_weight = getattr(config, "router_aux_loss_coef", None)
    counted = any(experts_per_token(layer) for layer in layer_configs(config))
    if own_weight is not None and counted and _gives_router_logits(network):
        return weight
    if weight == own_weight:
        return 0.0  # The default, from a config that names a weight which its model does not use.
    if not fused_expert_weights(network.lm):
        reason = "it is no mixture of experts"
    elif own_weight is None:
        reason = "its experts are not balanced by such a loss (its config has no router_aux_loss_coef)"
    else:
        reason = "transformers does not give its routers' logits"
    raise InputError(f"loss.router={weight} would do nothing for {given}, because {reason}. Set loss.router=0.")


@torch.no_grad()
def _gives_router_logits(network: Network) -> bool:
    batch = probe_batch(network, network.lm.get_input_embeddings().weight.shape[0] * 7 // 8)
    hidden = network(lambda: network.run_rows(batch, routed=True))
    network.release()
    return hidden.routers is not None
