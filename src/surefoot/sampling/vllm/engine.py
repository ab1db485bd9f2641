"""Samples through vLLM servers. Each machine's first worker runs that machine's servers, so all stay on loopback."""

import asyncio
import math
import os
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import torch
from torch import Tensor

from surefoot.config import Config
from surefoot.device import empty_cache, gpu_count, is_gpu
from surefoot.errors import InputError, RunError, ServerLost
from surefoot.groups import ImageSpan
from surefoot.models.model import Model
from surefoot.models.spec import ModelSpec
from surefoot.sampling.base import Engine, Generation, SamplingParams
from surefoot.sampling.completion import Completion, StopRules
from surefoot.sampling.vllm import gpu_transfer
from surefoot.sampling.vllm.client import SERVED_NAME, Client, Unreachable, WeightUpdate
from surefoot.sampling.vllm.protocol import masked_ids, parse_response, prompt_body, sampling_body
from surefoot.sampling.vllm.server import POLL_SECONDS, ServerProcess, ServerSupervisor, server_command
from surefoot.sampling.vllm.weights import has_fused_adapter, send_weights, write_update

MAX_CONCURRENT_REQUESTS = 512
MAX_ATTEMPTS = 5
CHECK_SECONDS = 1.0
"""How long a check of a server's weights stays valid. No server can die and restart in this time."""


class VllmEngine(Engine):
    continues_grammars = False

    def __init__(
        self, config: Config, policy: Model, stop_rules: StopRules, spec: ModelSpec, longest: int, memory_share: float
    ) -> None:
        """Starts or joins vLLM servers. One that we start takes `memory_share` of its GPUs. All workers call this."""
        world = policy.backbone.placement.world
        self.model = policy
        self.config = config
        self.world = world
        self.stop_rules = stop_rules
        self.spec = spec
        self.memory_share = memory_share
        on_gpu = is_gpu(world.device)
        if config.lora.rank and config.precision == "fp32" and on_gpu:
            raise InputError("On a GPU, vLLM has no LoRA in fp32. Set precision=bf16, or rollout.engine=native.")
        if has_fused_adapter(policy) and not on_gpu and not config.vllm.urls:
            raise InputError("On a CPU, vLLM has no LoRA on experts. Remove them from lora.targets, or rollout.engine.")
        shares_gpus = on_gpu and not config.vllm.gpus_per_worker and not config.vllm.urls
        self.sleeps = shares_gpus and not config.rollout.lag
        self.uses_files = not on_gpu or bool(config.vllm.urls or policy.adapter)
        self.supervisors: list[ServerSupervisor] = []
        self.local_ranks: list[int] = []
        """The workers on this machine."""
        self.own_gpus: list[torch.device] = []
        """The GPUs of vLLM's on which this worker puts the weights."""
        self.folder: Path | None = None
        self.update = WeightUpdate("")
        self.threads = ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS)
        try:
            urls = self._start_on_every_machine(longest)
        except BaseException:
            self.close()
            raise
        self.clients = [Client(url, config.parallel.timeout) for url in urls]
        self.check_lock = threading.Lock()
        self.checked_at: dict[Client, float] = {}
        """When each server was last seen to hold the weights."""
        self.last_prompt: tuple[tuple[Any, ...], dict[str, Any]] = ((), {})
        """The last prompt's key and request body, so that consecutive siblings encode their images once."""

    def _start_on_every_machine(self, longest: int) -> list[str]:
        """Starts each machine's vLLM servers, and returns the URLs of those that this worker uses."""
        hostname = ""  # Servers that the user has started are shared by all workers.
        if not self.config.vllm.urls:
            hostname = socket.gethostname()
        used_gpus = []
        for rank, (other_hostname, gpu) in enumerate(self.world.all_gather_object((hostname, self.world.device.index))):
            if other_hostname == hostname:
                self.local_ranks.append(rank)
                used_gpus.append(gpu)
        first_local_rank = self.local_ranks[0]
        if not self.uses_files:
            indices = vllm_gpus(gpu_count(), used_gpus, self.config.vllm.gpus_per_worker)
            own = indices[self.local_ranks.index(self.world.rank) :: len(self.local_ranks)]
            self.own_gpus = [torch.device(self.world.device.type, index) for index in own]

        def start_if_first() -> list[str]:
            if self.world.rank != first_local_rank:
                return []
            return self._start_servers(used_gpus, longest)

        return self.world.on_all(start_if_first)[first_local_rank]

    def _start_servers(self, used_gpus: Sequence[int], longest: int) -> list[str]:
        config = self.config
        timeout = config.parallel.timeout
        run_folder = Path(config.output or "").expanduser().absolute()
        run_folder.mkdir(parents=True, exist_ok=True)
        if config.vllm.urls:
            # Servers that we did not start may be elsewhere, and read the weights from the run folder.
            self.folder = Path(tempfile.mkdtemp(prefix=".surefoot-weights-", dir=run_folder))
            self.folder.chmod(run_folder.stat().st_mode)  # They may run as another user.
            for url in config.vllm.urls:
                self.supervisors.append(ServerSupervisor(Client(url, timeout), None, 0))
        else:
            self.folder = Path(tempfile.mkdtemp(prefix=".surefoot-weights-"))
            on_cpu = not is_gpu(self.world.device)
            is_fused = has_fused_adapter(self.model)
            command = server_command(config, self.spec, longest, self.memory_share, self.sleeps, on_cpu, is_fused)
            for number, gpus in enumerate(self._gpu_sets(used_gpus)):
                log_file = run_folder / "vllm" / f"server-{self.world.rank}-{number}.log"
                process = ServerProcess(command, gpus, log_file, self.folder)
                self.supervisors.append(
                    ServerSupervisor(Client(process.url, timeout), process, config.parallel.restarts)
                )
        for supervisor in self.supervisors:
            supervisor.wait_for_start()
        self._sleep()
        return [supervisor.client.url for supervisor in self.supervisors]

    def _gpu_sets(self, used_gpus: Sequence[int]) -> list[list[str]]:
        if not is_gpu(self.world.device):
            return [[]]
        empty_cache()
        visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(gpu_count())))
        settings = self.config.vllm
        return gpu_sets(visible.split(","), used_gpus, settings.gpus_per_worker, settings.tensor_parallel)

    def _sleep(self) -> None:
        if self.sleeps:
            for supervisor in self.supervisors:
                supervisor.sleep(keeps_weights=bool(self.model.adapter))

    def _wake_up(self) -> None:
        empty_cache()
        self.world.all_gather_object(None)  # Every worker has now freed its memory.
        if self.sleeps:
            self._on_each_server(ServerSupervisor.wake_up)

    def update_weights(self, model: Model, weight_overrides: Mapping[str, Tensor] | None = None) -> None:
        version = self.world.on_main(lambda: f"{SERVED_NAME}-{uuid4().hex[:12]}")
        for supervisor in self.supervisors:
            supervisor.update = None
        if self.uses_files:
            self._update_through_files(model, weight_overrides or {}, version)
        else:
            self._update_through_gpus(model, weight_overrides or {}, version)
        self.model = model
        self.checked_at = {}
        self.last_prompt = ((), {})

    def _update_through_files(self, model: Model, weight_overrides: Mapping[str, Tensor], version: str) -> None:
        version_folder = None
        if self.folder:
            if self.update.version:
                shutil.rmtree(self.folder / self.update.version, ignore_errors=True)
            version_folder = self.folder / version
            version_folder.mkdir()
        self.update = write_update(model, weight_overrides, self.spec.base, version, version_folder)
        self._wake_up()
        self._on_each_server(lambda supervisor: supervisor.publish(self.update))

    def _update_through_gpus(self, model: Model, weight_overrides: Mapping[str, Tensor], version: str) -> None:
        def send(part: dict[str, Tensor]) -> None:
            everyones = self.world.all_gather_object(gpu_transfer.share(part, self.own_gpus))
            info = gpu_transfer.update_info(part, [everyones[rank] for rank in self.local_ranks])
            self._on_each_server(lambda supervisor: supervisor.client.send_part(info))

        self._wake_up()
        self._on_each_server(ServerSupervisor.wait_until_healthy)
        self._on_each_server(lambda supervisor: supervisor.client.begin_update())
        head_sum = send_weights(model, weight_overrides, send)
        self.update = WeightUpdate(version, head_sum=head_sum, masked_ids=masked_ids(model))
        self._on_each_server(lambda supervisor: supervisor.client.finish_update(self.update))
        for supervisor in self.supervisors:
            supervisor.update = self.update
        empty_cache()

    def _on_each_server(self, action: Callable[[ServerSupervisor], None]) -> None:
        """Runs `action` for all servers of all machines at once. All workers call this together."""

        def on_own_servers() -> None:
            try:
                with ThreadPoolExecutor() as pool:
                    list(pool.map(action, self.supervisors))
            except Unreachable as error:
                raise ServerLost(f"vLLM failed during an update: {error}") from None

        self.world.on_all(on_own_servers)

    def sleep(self) -> None:
        self.world.all_gather_object(None)
        self.world.on_all(self._sleep)

    async def generate(
        self, prompt: np.ndarray, params: SamplingParams, images: Sequence[ImageSpan] = ()
    ) -> Generation:
        key = (prompt.tobytes(), *(image.identity for image in images))
        if key != self.last_prompt[0]:
            self.last_prompt = (key, prompt_body(self.model, prompt, images))
        body = self.last_prompt[1] | {"sampling_params": sampling_body(self.model, params, self.stop_rules.token_ids)}
        if self.update.adapter:
            body["model"] = self.update.version
        # Siblings and their later turns go to one server, whose prefix cache then holds their prompt once.
        client = self.clients[params.group % len(self.clients)]
        cancelled = threading.Event()
        try:
            for attempt in range(1, MAX_ATTEMPTS + 1):
                try:
                    response = await asyncio.wrap_future(self.threads.submit(self._post, client, body, cancelled))
                    completion = Completion(params, self.stop_rules, counts_kept=False)
                    return parse_response(response, prompt, bool(images), completion)
                except Unreachable as error:
                    last_error = error
                    await asyncio.sleep(POLL_SECONDS * attempt)
                    self.checked_at.pop(client, None)
        finally:
            cancelled.set()
        raise RunError(f"A request to vLLM failed {MAX_ATTEMPTS} times: {last_error}")

    def _post(self, client: Client, body: dict[str, Any], cancelled: threading.Event) -> Any:
        with self.check_lock:
            if time.monotonic() - self.checked_at.get(client, -math.inf) > CHECK_SECONDS:
                self._wait_for_weights(client, cancelled)
                self.checked_at[client] = time.monotonic()
        return client.call("/inference/v1/generate", body)

    def _wait_for_weights(self, client: Client, cancelled: threading.Event) -> None:
        """Waits until a vLLM server holds the current weights. A restarted one holds those that the run began with."""
        deadline = time.monotonic() + client.timeout
        while not cancelled.is_set():
            for supervisor in self.supervisors:
                if supervisor.failure:
                    raise supervisor.failure
            with suppress(Unreachable):
                if client.has_weights(self.update):
                    return
            if time.monotonic() > deadline:
                break
            cancelled.wait(POLL_SECONDS)
        raise RunError(f"The vLLM server at {client.url} was not back with the weights in {client.timeout:g} s.")

    def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)
        for supervisor in self.supervisors:
            supervisor.close()
        if self.folder:
            shutil.rmtree(self.folder, ignore_errors=True)


def vllm_gpus(count: int, used: Sequence[int], gpus_per_worker: int) -> list[int]:
    """Returns the indices of the GPUs that vLLM runs on, among `count` of which the trainer has `used` some."""
    if not gpus_per_worker:
        return list(used)
    return [index for index in range(count) if index not in used][: gpus_per_worker * len(used)]


def gpu_sets(
    visible: Sequence[str], used: Sequence[int], gpus_per_worker: int, tensor_parallel: int
) -> list[list[str]]:
    """Returns the GPUs of each vLLM server on a machine, given the `visible` ones and those `used` by the trainer."""
    gpus = [visible[index] for index in vllm_gpus(len(visible), used, gpus_per_worker)]
    if not gpus or len(gpus) % tensor_parallel:
        raise InputError(
            f"vllm.tensor_parallel={tensor_parallel} does not divide the {len(gpus)} GPUs that this machine has for "
            "vLLM. Change it, `workers` or vllm.gpus_per_worker."
        )
    return [gpus[start : start + tensor_parallel] for start in range(0, len(gpus), tensor_parallel)]
