"""One worker: joins the others, and runs the job."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from surefoot.collector import gc_paused
from surefoot.config import Config
from surefoot.device import NO_GPU, collective_backend, gpu_count, select_device
from surefoot.errors import InputError, RunError
from surefoot.launch.failures import FailureReport
from surefoot.launch.job import Job, is_under_torchrun
from surefoot.parallel.world import World, check_collectives
from surefoot.reporting.console import messages_to_stderr


def run(job: Job, world: World, stop_requested: Callable[[], bool]) -> Any:
    with gc_paused():
        from surefoot.jobs import evaluate, sample, train
        from surefoot.jobs.checks import check

    with messages_to_stderr(enabled=world.is_main):
        check_collectives(world)
        match job.kind:
            case "train":
                return train.train(job.config, world, stop_requested, **job.options)
            case "replay":
                return train.replay(job.config, world)
            case "evaluate":
                return evaluate.evaluate(job.config, world, **job.options)
            case "sample":
                return sample.sample(job.config, world)
            case "check":
                return check.check(job.config, world, **job.options)


def run_alone(job: Job, stop_requested: Callable[[], bool]) -> Any:
    try:
        return run(job, World(torch.device("cpu")), stop_requested)
    except (OSError, MemoryError) as error:
        raise RunError(FailureReport.of(error).message) from error


def run_in_group(job: Job, stop_requested: Callable[[], bool], rendezvous: str) -> Any:
    """Joins the process group and runs the job. It reads RANK, LOCAL_RANK and WORLD_SIZE, as torchrun sets them."""
    device = select_device(job.config.device, int(os.environ["LOCAL_RANK"]))
    rank = int(os.environ["RANK"])
    size = int(os.environ["WORLD_SIZE"])
    return run(job, join(job, device, init_method=rendezvous, rank=rank, world_size=size), stop_requested)


def own_world(config: Config) -> World:
    """Builds the rank, device and process group of a user's script that is itself a worker, alone or under torchrun."""
    size = 1
    if is_under_torchrun():
        size = int(os.environ["WORLD_SIZE"])
    if config.workers not in (None, size):
        raise InputError(f"workers={config.workers}, but this script runs as {size}. Start it with torchrun.")
    if config.device == "cuda" and not gpu_count():
        raise InputError(NO_GPU)
    if is_under_torchrun():
        world = join(Job("train", config), select_device(config.device, int(os.environ["LOCAL_RANK"])))
        check_collectives(world)
        return world
    if config.parallel.offload:
        raise InputError("parallel.offload needs a process group. Start the script with torchrun.")
    return World(select_device(config.device, 0))


def join(job: Job, device: torch.device, **rendezvous: Any) -> World:
    settings = job.config.parallel
    if not dist.is_initialized():  # A script under torchrun may train several stages.
        dist.init_process_group(collective_backend(device), timeout=timedelta(seconds=settings.timeout), **rendezvous)
    return World.of_process_group(device, settings.sequence, settings.timeout)
