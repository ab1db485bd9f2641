"""Samples through vLLM servers. Each machine's first worker runs that machine's servers, so all stay on loopback."""

import base64
import io
import math
import os
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from torch import Tensor

from surefoot.config import Config
from surefoot.errors import InputError, RunError
from surefoot.groups import Completion
from surefoot.models.model import Model
from surefoot.parallel.world import World
from surefoot.sampling.base import Deliver, Draft, Request, Sampler
from surefoot.sampling.vllm.client import SERVED_NAME, Client, Unreachable, Update
from surefoot.sampling.vllm.server import POLL_SECONDS, Keeper, Process, command_for
from surefoot.sampling.vllm.weights import write_update

REQUESTS_AT_ONCE, TRIES, MOST_BANNED = 512, 5, 1024


class VllmSampler(Sampler):
    def __init__(self, config: Config, world: World, stop_ids: frozenset[int], base: str, longest: int) -> None:
        """All workers make theirs together."""
        self.config, self.world, self.stop_ids, self.base = config, world, stop_ids, base
        settings = config.vllm
        if config.lora.rank and config.precision == "fp32" and world.device.type == "cuda":
            raise InputError("On a GPU, vLLM has no LoRA in fp32. Set precision=bf16, or rollout.engine=native.")
        shares_gpus = world.device.type == "cuda" and not settings.gpus_per_worker and not settings.urls
        self.sleeps = shares_gpus and not config.rollout.lag
        self.keepers: list[Keeper] = []
        self.folder: Path | None = None
        self.update = Update("")
        machine = "" if settings.urls else socket.gethostname()
        places = world.gather((machine, world.device.index))
        neighbours = [rank for rank, (name, _) in enumerate(places) if name == machine]
        try:
            used = [places[rank][1] for rank in neighbours]
            urls = world.together(lambda: self._start(used, longest) if world.rank == neighbours[0] else [])
        except BaseException:
            self.close()
            raise
        self.clients = [Client(url, config.parallel.timeout) for url in urls[neighbours[0]]]

    def _start(self, used: Sequence[int], longest: int) -> list[str]:
        config, run = self.config, Path(self.config.output or "").expanduser().absolute()
        run.mkdir(parents=True, exist_ok=True)
        # Servers that we did not start may be elsewhere, and read the weights from the run folder.
        self.folder = Path(tempfile.mkdtemp(prefix=".surefoot-weights-", dir=run if config.vllm.urls else None))
        for url in config.vllm.urls:
            self.keepers.append(Keeper(Client(url, config.parallel.timeout), None, 0))
        for number, gpus in enumerate([] if config.vllm.urls else self._gpu_sets(used)):
            command = command_for(config, self.base, longest, self.sleeps, self.world.device.type == "cpu")
            process = Process(command, gpus, run / "vllm" / f"server-{self.world.rank}-{number}.log", self.folder)
            self.keepers.append(Keeper(Client(process.url, config.parallel.timeout), process, config.parallel.restarts))
        for keeper in self.keepers:
            keeper.wait_for_start()
        self._rest("/sleep?level=1")
        return [keeper.client.url for keeper in self.keepers]

    def _gpu_sets(self, used: Sequence[int]) -> list[list[str]]:
        if self.world.device.type != "cuda":
            return [[]]
        torch.cuda.empty_cache()
        visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(torch.cuda.device_count())))
        return gpu_sets(visible.split(","), used, self.config.vllm.gpus_per_worker, self.config.vllm.tensor_parallel)

    def _rest(self, route: str) -> None:
        for keeper in self.keepers if self.sleeps else ():
            with suppress(Unreachable):  # It has died, and its keeper starts another.
                keeper.client.call(route, {})

    @contextmanager
    def serving(self, model: Model, instead: Mapping[str, Tensor] | None = None) -> Iterator[Model]:
        if model.banned is not None and len(model.banned) > MOST_BANNED:
            raise InputError(f"This model has {len(model.banned)} ids that must not be drawn; vLLM bans {MOST_BANNED}.")
        version = self.world.on_leader(lambda: f"{SERVED_NAME}-{uuid4().hex[:12]}")
        for keeper in self.keepers:
            keeper.update = None
        if self.folder:
            shutil.rmtree(self.folder / self.update.version, ignore_errors=True)
            (self.folder / version).mkdir(parents=True)
        self.update = write_update(model, instead or {}, self.base, version, self.folder and self.folder / version)
        torch.cuda.empty_cache()
        self.world.gather(None)  # Every worker has now freed its memory.
        self.world.together(self._publish)
        yield model
        self.world.gather(None)
        self.world.together(lambda: self._rest("/sleep?level=1"))

    def _publish(self) -> None:
        self._rest("/wake_up")
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda keeper: keeper.publish(self.update), self.keepers))

    def generate(self, model: Model, requests: Sequence[Request], deliver: Deliver, greedy: bool = False) -> None:
        pool, over = ThreadPoolExecutor(REQUESTS_AT_ONCE), threading.Event()
        try:
            for client in self.clients:
                self._wait_for_weights(client, over)
            jobs = {}
            for index, request in enumerate(requests):
                # Siblings go to one server, whose prefix cache then holds their prompt once.
                client, body = (
                    self.clients[(self.world.rank + index) % len(self.clients)],
                    self._body(model, request, greedy),
                )
                for sibling, key in enumerate(request.keys):
                    jobs[pool.submit(self._complete, client, body, key, request, over)] = index, sibling
            for job in as_completed(jobs):
                deliver(*jobs[job], job.result())
        finally:
            over.set()
            pool.shutdown(wait=False, cancel_futures=True)

    def _body(self, model: Model, request: Request, greedy: bool) -> dict[str, Any]:
        ids = request.prompt.tolist()
        images: list[dict[str, str]] = []
        for picture in reversed(request.pictures):  # vLLM expands each image's tag itself.
            assert model.network.vision
            pictures, png = model.network.vision.pictures, io.BytesIO()
            tag = pictures.processor.tokenizer(pictures.tag, add_special_tokens=False)["input_ids"]
            ids[picture.start : picture.start + len(picture.tokens)] = tag
            pictures.open(picture).save(png, "PNG", compress_level=1)
            images.insert(
                0, {"type": "image_url", "url": f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"}
            )
        sampling = {
            "temperature": 0.0 if greedy else model.temperature,
            "max_tokens": request.max_tokens,
            "stop_token_ids": sorted(self.stop_ids),
            "ignore_eos": True,
            "logprobs": 0,
            "detokenize": False,
            "logit_bias": None if model.banned is None else dict.fromkeys(model.banned.tolist(), -1e9),
        }
        named = {"model": self.update.version} if self.update.adapter else {}
        return named | {
            "token_ids": ids,
            "content_parts": images or None,
            "return_token_ids": bool(images),
            "sampling_params": sampling,
        }

    def _complete(
        self, client: Client, body: dict[str, Any], key: int, request: Request, over: threading.Event
    ) -> Completion:
        body = body | {"sampling_params": body["sampling_params"] | {"seed": key % 2**63}}
        for tried in range(1, TRIES + 1):
            try:
                return self._read(client.call("/inference/v1/generate", body), request)
            except Unreachable as error:
                fault = error
                over.wait(POLL_SECONDS * tried)
                self._wait_for_weights(client, over)
        raise RunError(f"A request to vLLM failed {TRIES} times: {fault}")

    def _read(self, answer: dict[str, Any], request: Request) -> Completion:
        if request.pictures and answer["prompt_token_ids"] != request.prompt.tolist():
            raise RunError("vLLM turns an image into other tokens than the trainer does. Use rollout.engine=native.")
        choice, draft = answer["choices"][0], Draft(request.max_tokens, self.stop_ids)
        for token, entry in zip(
            choice["token_ids"] or (), (choice["logprobs"] or {}).get("content") or (), strict=False
        ):
            logprob = entry["logprob"]  # vLLM writes what is not finite as null or -9999.
            if completion := draft.extend(token, math.nan if logprob is None or logprob <= -9999 else logprob):
                return completion
        raise Unreachable(f"it ended a completion early ({choice['finish_reason']})")

    def _wait_for_weights(self, client: Client, over: threading.Event) -> None:
        """A server that has been restarted holds the model that the run began with."""
        deadline = time.monotonic() + client.timeout
        while not over.is_set():
            if failure := next((keeper.failure for keeper in self.keepers if keeper.failure), None):
                raise RunError(failure)
            with suppress(Unreachable):
                if client.holds(self.update):
                    return
            if time.monotonic() > deadline:
                break
            over.wait(POLL_SECONDS)
        raise RunError(f"The vLLM server at {client.url} was not back with the weights in {client.timeout:g} s.")

    def close(self) -> None:
        for keeper in self.keepers:
            keeper.close()
        if self.folder:
            shutil.rmtree(self.folder, ignore_errors=True)


def gpu_sets(visible: Sequence[str], used: Sequence[int], own_per_worker: int, size: int) -> list[list[str]]:
    """The GPUs of each server on a machine whose workers have the `used` ones of those that are `visible`."""
    spare = [gpu for index, gpu in enumerate(visible) if index not in used][: own_per_worker * len(used)]
    gpus = spare if own_per_worker else [visible[index] for index in used]
    if not gpus or len(gpus) % size:
        raise InputError(
            f"vllm.tensor_parallel={size} does not divide the {len(gpus)} GPUs that this machine has for vLLM. Change "
            "it, `workers` or vllm.gpus_per_worker."
        )
    return [gpus[start : start + size] for start in range(0, len(gpus), size)]
