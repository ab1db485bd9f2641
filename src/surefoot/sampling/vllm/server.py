"""Starts vLLM servers, keeps them holding the newest weights, and stops those that it started."""

import json
import math
import os
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from surefoot.config import Config
from surefoot.config.revisions import by_repository
from surefoot.errors import InputError, RunError, ServerLost, first_line, log
from surefoot.models.spec import ModelSpec
from surefoot.processes.guard import Guard
from surefoot.sampling.vllm.client import SERVED_NAME, Client, Unreachable, WeightUpdate
from surefoot.web import UNIX

POLL_SECONDS = 0.5
LOAD_TRIES = 3
UNHEALTHY_SECONDS = 60.0
"""How long a server may be unhealthy before it is killed. It can hang on after its engine has died."""
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


def server_command(
    config: Config,
    spec: ModelSpec,
    longest: int,
    memory_share: float,
    sleeps: bool,
    on_cpu: bool,
    adapts_experts: bool = False,
) -> list[str]:
    settings = config.vllm
    base = spec.base
    options = {
        "served-model-name": SERVED_NAME,
        "dtype": {"bf16": "bfloat16", "fp32": "float32"}[config.precision],
        "max-model-len": longest,
        "tensor-parallel-size": settings.tensor_parallel,
        "gpu-memory-utilization": f"{memory_share:.4g}",
        "logprobs-mode": "processed_logprobs",
        "generation-config": "vllm",
        "worker-extension-cls": "surefoot_vllm.Extension",
        "weight-transfer-config": json.dumps({"backend": "surefoot"}),
        "structured-outputs-config": json.dumps({"backend": "guidance"}),  # It must make the trainer's masks.
        "mm-processor-kwargs": json.dumps(config.images.processor),
    }
    switches = {
        "enable-scale-out": True,
        "enable-prompt-tokens-details": True,
        "disable-uvicorn-access-log": True,
        "enable-sleep-mode": sleeps,
        "trust-remote-code": config.remote_code,
        # On a CPU, vLLM's engine dies when a seeded request's prompt is cut into chunks.
        "no-enable-chunked-prefill": on_cpu,
    }
    if config.lora.rank:
        options["max-lora-rank"] = _max_lora_rank(config.lora.rank)
        switches["enable-lora"] = True
        switches["enable-mixed-moe-lora-format"] = adapts_experts
    if spec.overrides:
        options["hf-overrides"] = json.dumps(spec.overrides)
    revision = by_repository(config.revisions).get(base)
    if revision:
        options |= {"revision": revision, "tokenizer-revision": revision}
    command = [settings.python or sys.executable, "-P", "-m", "surefoot_vllm_cli", "serve", base]
    for name, value in options.items():
        command.append(f"--{name}={value}")
    for name, is_on in switches.items():
        if is_on:
            command.append(f"--{name}")
    return [*command, *settings.options]


def _max_lora_rank(rank: int) -> int:
    """Returns the smallest of vLLM's LoRA ranks that is large enough, or else `rank` itself."""
    for supported in _LORA_RANKS:
        if supported >= rank:
            return supported
    return rank


def _server_environment(gpus: Sequence[str]) -> dict[str, str]:
    """Returns a vLLM server's environment: ours without torchrun's variables, and with our plugin on the path."""
    dropped = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_", "TORCHELASTIC_", "PYTHONPATH")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    environment |= {
        "PYTHONPATH": str(Path(__file__).with_name("plugin")),
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
        "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",  # IPC handles are pickled. Only our user can open the socket.
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
    }
    if gpus:
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    return environment


class ServerProcess:
    """A vLLM server that we started, in a process group that ends when we do, even by SIGKILL."""

    def __init__(self, command: Sequence[str], gpus: Sequence[str], log_file: Path, scratch: Path) -> None:
        """Starts a vLLM server on a Unix socket in `scratch`, an owner-only folder that is removed when it ends."""
        self.scratch = scratch
        # vLLM's key does not guard the routes that replace its weights, so it gets no port at all.
        address = scratch / f"{log_file.stem}.sock"
        self.command = [*command, f"--uds={address}"]
        self.address = address
        self.url = f"{UNIX}{address}"
        self.log_file = log_file
        self.environment = _server_environment(gpus)
        self.start()

    def start(self) -> None:
        self.guard = Guard(self.scratch)
        self.address.unlink(missing_ok=True)
        self.log_file.parent.mkdir(parents=True, exist_ok=True)
        try:
            with self.log_file.open("ab") as output:
                self.process = subprocess.Popen(
                    self.command,
                    env=self.environment,
                    process_group=self.guard.group,
                    stdin=subprocess.DEVNULL,
                    stdout=output.fileno(),
                    stderr=output.fileno(),
                )
        except OSError as error:
            self.guard.kill()
            raise InputError(f"vllm.python={self.command[0]} cannot be run: {error.strerror}.") from None

    def stop(self) -> None:
        self.guard.kill()
        self.process.wait()

    def last_logged_error(self) -> str:
        """Returns the last error in the vLLM server's log, or else its last line."""
        lines = self.log_file.read_text(errors="replace").splitlines()[-200:] or [""]
        errors = [line for line in lines if "Error" in line and "root cause above" not in line]
        return f"{(errors or lines)[-1][-400:]} (see {self.log_file})"


class ServerSupervisor:
    """Restarts one server and reloads its weights.

    It works from a thread, since this worker may be waiting for others who need that server.
    """

    def __init__(self, client: Client, process: ServerProcess | None, restarts: int) -> None:
        self.client = client
        self.process = process
        self.restarts = restarts
        self.update: WeightUpdate | None = None
        self.failure: RunError | None = None
        self.is_asleep = False
        self.last_healthy_at = math.inf
        self.lock = threading.Lock()
        self.closing = threading.Event()
        self.thread = threading.Thread(target=self._watch, daemon=True)

    def wait_for_start(self) -> None:
        deadline = time.monotonic() + self.client.timeout
        while not self.client.is_healthy():
            if self.process is None:
                raise InputError(f"vllm.urls: no server answers at {self.client.url}. Start it, or leave this out.")
            if self.process.process.poll() is not None or time.monotonic() > deadline:
                last_error = self.process.last_logged_error()
                if "No module named 'vllm'" in last_error:
                    raise InputError('rollout.engine=vllm needs vLLM: pip install ".[vllm]", or set vllm.python.')
                raise RunError(f"vLLM did not start: {last_error}")
            time.sleep(POLL_SECONDS)
        self.thread.start()

    def publish(self, update: WeightUpdate) -> None:
        with self.lock:
            self.update = update
            with suppress(Unreachable):  # The thread loads it once the server is back.
                self.client.load(update)

    def sleep(self, keeps_weights: bool) -> None:
        """Puts the vLLM server to sleep, which frees its GPU memory. Weights that it keeps wait on the host."""
        with self.lock:
            self.is_asleep = True
            route = f"/sleep?level={1 if keeps_weights else 2}"
            self._switch(route, "go to sleep", "With LoRA it needs room for its weights in the host's memory.")

    def wait_until_healthy(self) -> None:
        """Waits for any restart of the server."""
        deadline = time.monotonic() + self.client.timeout
        while not self.client.is_healthy():
            if self.failure or time.monotonic() > deadline:
                raise self.failure or RunError(f"vLLM was not back in {self.client.timeout:g} s.")
            time.sleep(POLL_SECONDS)

    def wake_up(self) -> None:
        with self.lock:
            self.is_asleep = False
            self.last_healthy_at = time.monotonic()
            self._switch("/wake_up", "wake up", "If the GPU is out of memory, lower vllm.memory.")

    def _switch(self, route: str, action: str, advice: str) -> None:
        try:
            self.client.call(route, {})
        except Unreachable as error:
            if self.client.is_healthy():
                raise RunError(f"vLLM is running, and cannot {action}: {error} {advice}") from None
            log.warning(f"vLLM failed to {action}: {error}")
            if self.process:  # The failed server may hold memory. The watcher thread restarts it when needed.
                self.process.stop()

    def _watch(self) -> None:
        while not self.closing.wait(POLL_SECONDS) and not self.failure:
            with self.lock:
                try:
                    self._restore()
                except Unreachable:
                    continue
                except RunError as error:
                    self.failure = error
                except InputError as error:
                    self.failure = RunError(str(error))
                except Exception as error:  # Whoever waits for this server must hear of it.
                    self.failure = RunError(first_line(error))

    def _restore(self) -> None:
        if self.is_asleep:  # A new server would start awake, and take the memory that the trainer is using.
            return
        is_healthy = self.client.is_healthy()
        if is_healthy:
            self.last_healthy_at = time.monotonic()
        is_hung = not is_healthy and time.monotonic() - self.last_healthy_at > UNHEALTHY_SECONDS
        if self.process and (is_hung or self.process.process.poll() is not None):
            self.process.stop()
            self.last_healthy_at = math.inf
            if not self.restarts:
                raise RunError(
                    f"vLLM died, and no restart is left (parallel.restarts): {self.process.last_logged_error()}"
                )
            if self.update and not (self.update.parts or self.update.adapter):
                raise ServerLost(f"vLLM died: {self.process.last_logged_error()}")
            log.warning(f"vLLM died, and is started again: {self.process.last_logged_error()}")
            self.restarts -= 1
            self.process.start()
        elif is_healthy and self.update and not self.client.has_weights(self.update):
            self._reload(self.update)

    def _reload(self, update: WeightUpdate) -> None:
        for attempt in range(1, LOAD_TRIES + 1):
            try:
                return self.client.load(update)
            except Unreachable as error:
                if not self.client.is_healthy():
                    raise
                if attempt == LOAD_TRIES:
                    raise RunError(f"vLLM is running, and cannot load the weights: {error}") from None

    def close(self) -> None:
        self.closing.set()
        if self.process:
            with self.lock:
                self.process.stop()
