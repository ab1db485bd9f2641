"""`surefoot serve`: the server that agents are trained through, on a model that does not change."""

import asyncio
import re
import secrets
import signal
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from surefoot import device
from surefoot.config import load_config
from surefoot.config.parse import merge
from surefoot.config.presets import AGENT_PRESET
from surefoot.config.sections import Endpoint
from surefoot.errors import InputError
from surefoot.jobs.build import build_components
from surefoot.jobs.requests.refusals import refuse_others
from surefoot.jobs.setup import prepare
from surefoot.parallel.world import World
from surefoot.rollout.server.app import ChatApi
from surefoot.rollout.server.listening import listen, running
from surefoot.rollout.server.served import ServedChat
from surefoot.rollout.server.text_completions import TextCompleter
from surefoot.sampling.base import SamplingParams, run_to_completion

_SETTINGS = (
    "model template chat_template_kwargs date device precision remote_code limits.tokens batch.tokens vllm.* "
    "rollout.max_tokens rollout.temperature rollout.top_p rollout.top_k rollout.stop rollout.engine rollout.cache_gb "
    "rollout.speculate rollout.precision revisions prompt system model_config endpoint.* images.*"
)


def run_server(model: str, settings: dict[str, Any], port: int, api_key: str | None) -> None:
    """Serves a model over an OpenAI-compatible API until SIGINT or SIGTERM. Without `api_key`, it generates one."""
    if settings.get("prompt"):
        raise InputError("prompt would be ignored by a server, whose clients write their own prompts. Remove it.")
    key = api_key or f"sk-{secrets.token_urlsafe(24)}"
    if not re.fullmatch(r"[!-~]+", key):
        raise InputError("--api-key goes into an HTTP header, so it must be ASCII with no space. Give another.")
    endpoint = load_config(settings).endpoint
    with listen(endpoint, port) as listener, served(model, settings) as completer:
        chat = completer.chat

        def chat_for_key(given: str) -> ServedChat | None:
            return chat if secrets.compare_digest(given.encode(), key.encode()) else None

        run_to_completion(_serve(ChatApi(chat_for_key, completer), listener, endpoint, key))


@contextmanager
def served(model: str, settings: dict[str, Any]) -> Iterator[TextCompleter]:
    context = AGENT_PRESET["limits"]["tokens"]
    presets = {"model": model, "limits": {"tokens": context}, "rollout": {"max_tokens": context}}
    config = load_config(merge(presets, settings))
    refuse_others(config, presets, _SETTINGS, "a model that is only sampled from")
    rollout = config.rollout
    stop = tuple(rollout.stop)
    defaults = SamplingParams(0, rollout.max_tokens, rollout.temperature, rollout.top_k, rollout.top_p, stop)
    world = World(device.select_device(config.device, 0))
    with (
        tempfile.TemporaryDirectory() as scratch,
        prepare(config.updated({"output": None}), world, scratch, trains=False) as setup,
    ):
        components = build_components(setup)
        engine = components.rollouts.engine
        with engine.serving(components.policy):
            chat = ServedChat(engine, setup.inputs.encoder, defaults, setup.inputs.task)
            chat.model_name = model
            yield TextCompleter(chat, components.policy)


async def _serve(api: ChatApi, listener: socket.socket, endpoint: Endpoint, key: str) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with running(api, listener, endpoint) as base_url:
        print(f"{base_url}\n{key}", flush=True)
        await stop.wait()
