"""`surefoot serve`: the server that agents are trained through, on a model that does not change."""

import asyncio
import signal
import socket
import tempfile
from typing import Any

from surefoot import device
from surefoot.config import Config, load_config
from surefoot.config.parse import merge, setting_names, settings_matching, value_of
from surefoot.config.schema import AGENT_PRESET
from surefoot.errors import InputError
from surefoot.jobs.build import build_components
from surefoot.jobs.setup import prepare
from surefoot.parallel.world import World
from surefoot.rollout.server.app import ChatApi, listen, running
from surefoot.rollout.server.served import ServedChat
from surefoot.sampling.base import SamplingParams, run_to_completion

_SETTINGS = (
    "model template chat_template_kwargs date device precision remote_code limits.tokens batch.tokens vllm.* "
    "rollout.max_tokens rollout.temperature rollout.top_p rollout.top_k rollout.stop rollout.engine rollout.cache_gb "
    "rollout.speculate"
)


def run_server(model: str, settings: dict[str, Any], port: int) -> None:
    """Until SIGINT or SIGTERM."""
    config = _serving_config(model, settings)
    rollout = config.rollout
    defaults = SamplingParams(
        0, rollout.max_tokens, rollout.temperature, rollout.top_k, rollout.top_p, tuple(rollout.stop)
    )
    world = World(device.select_device(config.device, 0))
    with (
        listen(port) as listener,
        tempfile.TemporaryDirectory() as scratch,
        prepare(config, world, scratch, trains=False) as setup,
    ):
        components = build_components(setup, trains=False)
        engine = components.rollouts.engine
        chat = ServedChat(engine, setup.inputs.encoder, defaults)
        with engine.serving(components.policy):
            run_to_completion(_serve(ChatApi(model, lambda _: chat), listener))


def _serving_config(model: str, settings: dict[str, Any]) -> Config:
    context = AGENT_PRESET["limits"]["tokens"]
    presets = {"model": model, "limits": {"tokens": context}, "rollout": {"max_tokens": context}}
    usual = load_config(presets)
    config = load_config(merge(presets, settings))
    for name in setting_names():
        if name not in settings_matching(_SETTINGS) and value_of(config, name) != value_of(usual, name):
            raise InputError(f"{name} would be ignored by a server. Remove it. It takes: {_SETTINGS}.")
    return config.model_copy(update={"output": None})


async def _serve(api: ChatApi, listener: socket.socket) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with running(api, listener) as base_url:
        print(base_url, flush=True)
        await stop.wait()
