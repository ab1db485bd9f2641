"""Runs inside vLLM's workers, perhaps in another environment, so it imports nothing from surefoot.

It extends vLLM's IPC weight transfer: a part may also be a safetensors file, and all that arrives is counted.
"""

import json
from typing import Any

import torch
from safetensors.torch import load_file
from surefoot_arrivals import Arrivals
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.ipc_engine import IPCWeightTransferEngine
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding


class CheckedEngine(IPCWeightTransferEngine):
    arrivals: Arrivals

    def start_weight_update(self) -> None:
        named = dict(self.model.named_parameters(remove_duplicate=False))
        tied = named.keys() - dict(self.model.named_parameters()).keys()
        if self.device.type == "cpu":  # There vLLM packs the experts only when it makes their kernel.
            for module in self.model.modules():
                if getattr(getattr(module, "quant_method", None), "moe_kernel", None):
                    module.quant_method.moe_kernel = None
        super().start_weight_update()
        self.arrivals = Arrivals(self.model, tied)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        with self.arrivals:
            if "path" in update_info:
                self.model.load_weights(load_file(update_info["path"], str(self.device)).items())
            else:
                super().update_weights(update_info)

    def finish_weight_update(self) -> None:
        super().finish_weight_update()
        # On a CPU the head multiplies by a packed copy, which is not renewed when it is tied to the embedding.
        head = _head(self.model)
        head.quant_method.process_weights_after_loading(head)


class Extension:
    model_runner: Any
    weight_transfer_engine: CheckedEngine
    device: torch.device

    def surefoot_missing(self) -> str:
        """Names, as JSON, this vLLM worker's parameters that the last update has not written in full."""
        return json.dumps(self.weight_transfer_engine.arrivals.missing())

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


WeightTransferEngineFactory.register_engine("surefoot", CheckedEngine)
