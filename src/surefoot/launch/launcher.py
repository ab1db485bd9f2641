"""Decides where a job's workers run: on a Ray cluster, under torchrun, in child processes, or in this process."""

import os
from importlib.util import find_spec
from typing import Any

from surefoot.collector import gc_paused
from surefoot.data.progress import announce_large_data
from surefoot.errors import InputError
from surefoot.jobs.requests.refusals import refuse_hidden
from surefoot.launch.failures import naming_lost_contact
from surefoot.launch.job import Job, StopSignal, is_under_torchrun
from surefoot.reporting.console import messages_to_stderr


def launch(job: Job) -> Any:
    """Runs the job to its end, and returns its result."""
    refuse_hidden(job.config)
    with messages_to_stderr(), StopSignal() as stop:
        announce_large_data(job.config.data)
        if job.config.cluster:
            return _launch_on_cluster(job, stop)
        return _launch_here(job, stop)


def _launch_on_cluster(job: Job, stop: StopSignal) -> Any:
    if not find_spec("ray"):
        raise InputError('`cluster` needs Ray. Install the extra on every machine: pip install ".[ray]"')
    from surefoot.launch.cluster import run_on_cluster

    return run_on_cluster(job, stop)


def _launch_here(job: Job, stop: StopSignal) -> Any:
    with gc_paused():  # These import torch, which is slow.
        from surefoot.device import NO_GPU, gpu_count
        from surefoot.launch import worker
        from surefoot.launch.local import run_locally

    config = job.config
    gpus = 0
    if config.device != "cpu":
        gpus = gpu_count()
    if config.device == "cuda" and not gpus:
        raise InputError(NO_GPU)

    if is_under_torchrun():
        world_size = int(os.environ["WORLD_SIZE"])
        if config.workers not in (None, world_size):
            raise InputError(f"workers={config.workers}, but torchrun started {world_size}. Leave workers out.")
        with naming_lost_contact(int(os.environ["RANK"])):
            return worker.run_in_group(job, stop, "env://")

    gpus_per_worker = 1 + config.vllm.gpus_per_worker
    count = config.workers or max(1, gpus // gpus_per_worker)
    if gpus and count > gpus:
        raise InputError(f"workers={count} needs a GPU each, and {gpus} are visible. Lower it, or set device=cpu.")
    # A device error spoils its process for good, so even one GPU gets a process that can be replaced.
    if count > 1 or gpus or config.parallel.offload:
        return run_locally(job, count, stop)
    return worker.run_alone(job, stop)
