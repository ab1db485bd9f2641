"""Places a job's workers, and restarts them. No tensor passes through here."""

import os
from importlib.util import find_spec
from typing import Any

from surefoot.errors import InputError
from surefoot.launch.job import Job, StopSignal, is_under_torchrun
from surefoot.reporting.console import messages_to_stderr


def launch(job: Job) -> Any:
    config = job.config
    with messages_to_stderr(), StopSignal() as stop:
        if config.cluster:
            if not find_spec("ray"):
                raise InputError('`cluster` needs Ray. Install the extra on every machine: pip install ".[ray]"')
            from surefoot.launch.cluster import run_on_cluster

            return run_on_cluster(job, stop)

        import torch

        from surefoot.launch import worker
        from surefoot.launch.local import run_locally

        gpus = 0 if config.device == "cpu" else torch.cuda.device_count()
        if config.device == "cuda" and not gpus:
            raise InputError("device=cuda, but PyTorch sees no GPU. Check its build and the driver, or set device=cpu.")
        if is_under_torchrun():
            if config.workers not in (None, started := int(os.environ["WORLD_SIZE"])):
                raise InputError(f"workers={config.workers}, but torchrun started {started}. Leave workers out.")
            return worker.run_in_group(job, stop, "env://")
        count = config.workers or gpus // (1 + config.vllm.gpus_per_worker) or 1
        if gpus and count > gpus:
            raise InputError(f"workers={count} needs a GPU each, and {gpus} are visible. Lower it, or set device=cpu.")
        # A device error spoils its process for good, so even one GPU gets a process that can be replaced.
        if count > 1 or gpus or config.parallel.offload:
            return run_locally(job, count, stop)
        return worker.run_alone(job, stop)
