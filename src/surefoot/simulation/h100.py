"""The seconds that a pass takes on an H100, by formula. None of these rates was measured by us."""

from dataclasses import dataclass

from surefoot.config import Config
from surefoot.memory.sizes import ModelSizes, element_size

BANDWIDTH = 2.8e12
"""Bytes a second from the GPU's memory, which is 84% of the published rate."""
PRODUCT_FLOPS = {"fp32": 45e12, "bf16": 650e12, "fp8": 1200e12}
ATTENTION_SHARE = 0.55
"""Attention's rate, as a share of that of products."""
ELEMENTWISE = 1.1
"""The factor on a long pass's products that pays for its norms, activations and the head's softmax."""
KERNELS_PER_LAYER = {"": 16, "fp8": 20}
KERNEL_SECONDS = 2e-6
"""The least time of a kernel in a CUDA graph."""
LAUNCH_SECONDS = 25e-6
"""The time that Python takes for a kernel that is in no graph."""
HOST_SECONDS_PER_ROW = 40e-6
"""The time that the GPU waits for each sequence at a host sync."""
LINK_BANDWIDTH = 300e9
"""Bytes a second that a GPU sends to the others. Between machines this takes a network card for each GPU."""
OPTIMIZER_BYTES = 40
"""The bytes that clipping and AdamW move for each weight."""


@dataclass(frozen=True)
class Formula:
    config: Config
    sizes: ModelSizes

    @property
    def slot_bytes(self) -> int:
        """The bytes of one token's keys and values."""
        return 2 * self.sizes.layers * self.sizes.key_width * self._sampler_element

    @property
    def _sampler_element(self) -> int:
        return 1 if self.config.rollout.precision else element_size(self.config)

    @property
    def _head(self) -> int:
        return self.sizes.vocabulary * self.sizes.width

    @property
    def _kernels(self) -> int:
        return self.sizes.layers * KERNELS_PER_LAYER["fp8" if self.config.rollout.precision else ""]

    def _attention_seconds(self, pairs: float) -> float:
        """Returns the time of a forward pass's attention over this many pairs of a query and a key."""
        flop = 4 * self.sizes.layers * self.sizes.query_width * pairs
        return flop / (ATTENTION_SHARE * PRODUCT_FLOPS[self.config.precision])

    def _sampler_products(self, tokens: int, draws: int) -> float:
        """Returns the time of a sampler's matrix products, which read their weights or are busy computing."""
        sizes = self.sizes
        full_rate = PRODUCT_FLOPS[self.config.precision]
        rate = PRODUCT_FLOPS["fp8"] if self.config.rollout.precision else full_rate
        routed = sizes.experts * sizes.routed_share
        dense = sizes.active - routed
        experts_read = sizes.experts * (1 - (1 - sizes.routed_share) ** tokens)
        size = element_size(self.config)
        return (
            max(dense * self._sampler_element / BANDWIDTH, 2 * dense * tokens / rate)
            + max(experts_read * size / BANDWIDTH, 2 * routed * tokens / full_rate)
            + max(self._head * size / BANDWIDTH, 2 * self._head * draws / full_rate)
        )

    def decode(self, rows: int, keys: float, gpus: int = 1) -> float:
        """Returns the time of one token for each row, which reads this many distinct keys, on `gpus` together."""
        read = keys * self.slot_bytes + rows * (2 * self.sizes.state_bytes + 2 * self.sizes.vocabulary)
        return (self._sampler_products(rows, rows) + read / BANDWIDTH) / gpus + self._kernels * KERNEL_SECONDS

    def prefill(self, tokens: int, draws: int, pairs: float, keys: float, gpus: int = 1) -> float:
        """Returns the time of a pass that reads prompts, beside decoding rows that read `keys`."""
        busy = ELEMENTWISE * self._sampler_products(tokens, draws) + self._attention_seconds(pairs)
        return max((busy + keys * self.slot_bytes / BANDWIDTH) / gpus, self._kernels * LAUNCH_SECONDS)

    def forward(self, tokens: int, pairs: float) -> float:
        """Returns the time of one of the trainer's forward passes."""
        products = 2 * (self.sizes.active + self._head) * tokens / PRODUCT_FLOPS[self.config.precision]
        return ELEMENTWISE * products + self._attention_seconds(pairs)

    def forward_backward(self, tokens: int, pairs: float) -> float:
        """A backward pass costs two forward ones, or one under LoRA. Attention's always costs two and a half."""
        passes = (2 if self.config.lora.rank else 3) + self.config.batch.recompute
        attention = 3.5 + self.config.batch.recompute
        return passes * self.forward(tokens, 0) + attention * self._attention_seconds(pairs)
