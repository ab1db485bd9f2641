"""One worker: joins the others, and runs the job."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from surefoot.errors import RunError
from surefoot.launch.failures import Report
from surefoot.launch.job import Job
from surefoot.parallel.world import World, check_collectives
from surefoot.reporting.console import messages_to_stderr


def run(job: Job, world: World, stop_requested: Callable[[], bool]) -> Any:
    from surefoot.training import jobs

    with messages_to_stderr(speaks=world.leads):
        check_collectives(world)
        return getattr(jobs, job.kind)(job.config, world, stop_requested, **job.options)


def run_alone(job: Job, stop_requested: Callable[[], bool]) -> Any:
    try:
        return run(job, World(torch.device("cpu")), stop_requested)
    except (OSError, MemoryError) as error:
        raise RunError(Report.of(error).message) from error


def run_in_group(job: Job, stop_requested: Callable[[], bool], rendezvous: str) -> Any:
    """Reads its place from RANK, LOCAL_RANK and WORLD_SIZE, as torchrun sets them."""
    on_gpu = job.config.device != "cpu" and torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return run(job, join(job, device, init_method=rendezvous, rank=rank, world_size=size), stop_requested)


def join(job: Job, device: torch.device, **rendezvous: Any) -> World:
    settings = job.config.parallel
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():  # A script under torchrun may train several stages.
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=timedelta(seconds=settings.timeout), **rendezvous)
    return World.of_process_group(device, settings.sequence, settings.timeout)
