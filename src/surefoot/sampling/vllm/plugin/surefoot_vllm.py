"""Runs inside vLLM's workers, perhaps in another environment, so it imports nothing from surefoot.

It adds a backend to vLLM's weight-transfer API that reads each part of an update from a safetensors file. That works
the same on GPUs and CPUs, shared or not, and between different versions of torch.
"""

import json
from dataclasses import dataclass
from typing import Any

import torch
from safetensors.torch import load_file
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.base import WeightTransferEngine, WeightTransferInitInfo, WeightTransferUpdateInfo
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload


@dataclass
class Part(WeightTransferUpdateInfo):
    path: str


class FileEngine(WeightTransferEngine):
    init_info_cls = WeightTransferInitInfo
    update_info_cls = Part

    def init_transfer_engine(self, init_info: Any) -> None:
        """Sets up no connection for weight transfer, since the weights come as files."""

    def shutdown(self) -> None:
        """Does nothing, since vLLM's weight transfer through files has no connection to close."""

    def start_weight_update(self) -> None:
        initialize_layerwise_reload(self.model)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.receive_weights(self.parse_update_info(update_info))  # vLLM's version also waits for an accelerator.

    def receive_weights(self, update_info: Part) -> None:
        self.model.load_weights(load_file(update_info.path, str(self.device)).items())

    def finish_weight_update(self) -> None:
        finalize_layerwise_reload(self.model, self.model_config)
        # On a CPU the head multiplies by a packed copy, which is not renewed when it is tied to the embedding.
        head = _head(self.model)
        head.quant_method.process_weights_after_loading(head)


class Extension:
    model_runner: Any
    device: torch.device

    def surefoot_head_sum(self, columns: str) -> float:
        """Sums the first `columns` of this vLLM worker's shard of the LM head, as a checksum of a weight sync."""
        head = _head(self.model_runner.get_model())
        one_hot = torch.eye(int(columns), head.embedding_dim, dtype=head.weight.dtype, device=self.device)
        rows = head.shard_indices.num_org_elements
        return head.quant_method.apply(head, one_hot)[:, :rows].double().sum().item()

    def surefoot_mask(self, ids: str) -> None:
        """Makes this vLLM worker ban these token ids, given as JSON, in all later requests."""
        model = self.model_runner.get_model()
        masked = torch.tensor(json.loads(ids), device=self.device)

        def compute_logits(*arguments: Any, **keywords: Any) -> torch.Tensor | None:
            logits = type(model).compute_logits(model, *arguments, **keywords)
            if logits is None:  # On a rank that does not sample.
                return None
            return logits.index_fill_(-1, masked, -torch.inf)

        model.compute_logits = compute_logits


def _head(model: Any) -> Any:
    """Returns the output head, or the embedding if the model has no head of its own."""
    embeddings = [module for module in model.modules() if isinstance(module, VocabParallelEmbedding)]
    for module in embeddings:
        if isinstance(module, ParallelLMHead):
            return module
    return embeddings[0]


WeightTransferEngineFactory.register_engine("surefoot", FileEngine)
