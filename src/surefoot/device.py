"""The one place that asks which kind of device this is: what suits it, and what it can tell of itself."""

import re
from dataclasses import dataclass
from functools import cache

import psutil
import torch

NO_GPU = "device=cuda, but PyTorch sees no GPU. Check its build and the driver, or set device=cpu."


@dataclass(frozen=True)
class Tuning:
    """Sizes that change speed and memory, and never a result."""

    tile_rows: int
    """Queries in one tile of attention, for long sequences."""
    head_chunk_bytes: int
    """The most bytes of logits that are computed at once."""
    softmax_strip_logits: int
    """A chunk goes through the fp32 softmax in strips, which on a CPU stay in the cache."""
    head_block_columns: int | None
    """On a CPU the vocabulary is held in blocks, since each very large tensor costs fresh pages from the system."""
    max_decode_rows: int
    """The most sequences in one decode step. More are no faster, and each holds a vocabulary of logits."""
    decode_steps: int
    """The decode steps between two host syncs, which check what has finished and leave a GPU idle."""
    max_prefill_tokens: int
    tokens_per_weight_read: int
    """About how many more tokens a decoding pass computes in the time that reading the weights takes."""
    speculate: dict[str, int]
    """The default of `rollout.speculate` by precision, where it has been measured to pay."""
    static_sampler_memory: bool
    """Whether the engine keeps its weights for the run, and takes its whole cache at once."""
    sampler_partial_sorts: tuple[int, ...]
    """The partial sort sizes to try for top-k and top-p. Checking whether one was enough costs a host sync."""
    kv_cache_bytes: int | None
    """The size of the KV cache, or None for what the memory plan leaves."""
    token_budgets: range | None
    """The budgets to try for a pass's tokens, or None for what free memory holds. A CPU gains little by more."""
    graph_tokens: tuple[int, ...]
    """The sizes of a CPU's recorded decoding passes. Each keeps all its activations, and larger ones gain little."""
    process_bytes: float
    """The memory that a process takes for the libraries themselves."""


TUNING = {
    "cpu": Tuning(
        tile_rows=128,
        head_chunk_bytes=5 * 2**26,
        softmax_strip_logits=2**20,
        head_block_columns=4096,
        max_decode_rows=256,
        decode_steps=1,
        max_prefill_tokens=2048,
        tokens_per_weight_read=16,
        speculate={"fp32": 8},
        static_sampler_memory=False,
        sampler_partial_sorts=(64, 2048),
        kv_cache_bytes=2**30,
        token_budgets=range(3072, 1279, -256),
        graph_tokens=(1, 4, *range(8, 65, 8)),
        process_bytes=0.65e9,
    ),
    "cuda": Tuning(
        tile_rows=512,
        head_chunk_bytes=2**29,
        softmax_strip_logits=2**26,
        head_block_columns=None,
        max_decode_rows=1024,
        decode_steps=16,
        max_prefill_tokens=8192,
        tokens_per_weight_read=128,
        speculate={},
        static_sampler_memory=True,
        sampler_partial_sorts=(),
        kv_cache_bytes=None,
        token_budgets=None,
        graph_tokens=(),
        process_bytes=1e9,
    ),
}


def tuning_for(device: torch.device) -> Tuning:
    return TUNING[device.type]


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def gpu_count() -> int:
    return torch.cuda.device_count()


def select_device(setting: str, local_rank: int) -> torch.device:
    """Returns this worker's device under the `device` setting, and makes it the current one."""
    if setting == "cpu" or not gpu_count():
        return torch.device("cpu")
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def collective_backend(device: torch.device) -> str:
    if is_gpu(device):
        return "cpu:gloo,cuda:nccl"
    return "gloo"


def has_bf16(device: torch.device) -> bool:
    if is_gpu(device):
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def has_fast_bf16(device: torch.device) -> bool:
    """Returns whether matrix products are faster in bf16 than in fp32."""
    features = torch.cpu.get_capabilities()
    is_recent_xeon = features.get("cpu_name", "").startswith("Intel") and features.get("avx512_fp16")
    if is_recent_xeon and not is_gpu(device):
        # Some virtual machines hide AMX. Without it, these cores run bf16 at 0.6 times their rate in fp32.
        return bool(features.get("amx_bf16"))
    return has_bf16(device)


def has_matrix_unit() -> bool:
    """Returns whether the CPU has instructions for whole bf16 matrices, which oneDNN uses and our kernels do not."""
    features = torch.cpu.get_capabilities()
    return bool(features.get("amx_bf16") or features.get("bf16"))


def has_fp8(device: torch.device) -> bool:
    return is_gpu(device) and torch.cuda.get_device_capability(device) >= (8, 9)


def use_exact_fp32() -> None:
    """Makes this process's fp32 products and convolutions IEEE ones. Many images turn TF32 on for all programs."""
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False


def free_memory(device: torch.device) -> int:
    if is_gpu(device):
        empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return psutil.virtual_memory().available


def total_memory(device: torch.device) -> int:
    if is_gpu(device):
        return torch.cuda.mem_get_info(device)[1]
    return psutil.virtual_memory().total


def empty_cache() -> None:
    """Gives a GPU's cached blocks back, for another process or a larger allocation."""
    torch.cuda.empty_cache()


_OUT_OF_MEMORY = re.compile(
    r"can't allocate memory|std::bad_alloc"  # The host's allocators.
    r"|(CUDA|Cuda|HIP)\b.{0,20}out of memory|CUDA_ERROR_OUT_OF_MEMORY"  # The runtime, the driver, Triton and NCCL.
    r"|Failed to CUDA (host )?[cm]?alloc"  # NCCL.
    r"|CU[A-Z]+_(STATUS_)?(\w+_)?ALLOC(ATION)?_FAILED"  # cuBLAS, cuDNN and their like.
)


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether an error means out of memory. Only PyTorch's allocator has a type, so messages count too."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    is_ours = type(error).__module__.startswith("surefoot.")  # A diagnosis may quote such a message.
    return not is_ours and bool(_OUT_OF_MEMORY.search(str(error)))


def synchronize(device: torch.device) -> None:
    if is_gpu(device):
        torch.cuda.synchronize(device)


@cache
def sampling_stream(device: torch.device) -> "torch.cuda.Stream":
    """Returns the one CUDA stream for sampling. PyTorch reuses a few, so a new one each time would soon be NCCL's."""
    return torch.cuda.Stream(device, priority=-1)


def use_sampling_stream(device: torch.device) -> None:
    """Moves this thread to the sampling stream, so that its kernels overlap those of other threads."""
    if is_gpu(device):
        torch.cuda.set_device(device)
        torch.cuda.set_stream(sampling_stream(device))
