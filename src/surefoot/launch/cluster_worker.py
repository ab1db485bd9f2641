"""One worker on a Ray cluster's machine."""

import io
import os
import pickle
import socket
import time
from contextlib import redirect_stderr
from datetime import timedelta
from typing import Any, TypedDict

import ray
import torch
import torch.distributed as dist
from ray.train.backend import Backend
from ray.train.collective import broadcast_from_rank_zero
from ray.train.torch import TorchConfig, get_device

from surefoot.device import select_device
from surefoot.launch import worker
from surefoot.launch.failures import GRACE_SECONDS, FailureReport
from surefoot.launch.progress import report_progress


class WorkerArgs(TypedDict):
    """Ray Train's `train_loop_config`, which must be a dict."""

    mailbox: Any
    threads: int | None
    """The worker's CPU threads, or None for an equal share of the machine's cores."""


class _MailboxWriter(io.TextIOBase):
    def __init__(self, mailbox: Any) -> None:
        self.mailbox = mailbox

    def write(self, text: str) -> int:
        ray.get(self.mailbox.write.remote(text))
        return len(text)


class _VisibleGpus(Backend):
    share_cuda_visible_devices = True


class ClusterAddressTorchConfig(TorchConfig):
    """A `TorchConfig` that skips Ray's store, which listens on every interface. Ours uses the cluster's address."""

    @property
    def backend_cls(self) -> type:
        return _VisibleGpus


def run_worker(args: WorkerArgs) -> Any:
    context = ray.train.get_context()
    mailbox = args["mailbox"]
    rank = context.get_world_rank()
    world_size = context.get_world_size()
    report_progress(lambda progress: mailbox.set_progress.remote(rank, progress))
    try:
        pickled_job, variables = ray.get(mailbox.job.remote())
        os.environ.update(variables)  # Before the Hub's library is imported.
        job = pickle.loads(pickled_job)
        threads = args["threads"] or max(1, (os.cpu_count() or 1) // context.get_local_world_size())
        torch.set_num_threads(threads)
        timeout = timedelta(seconds=max(60, job.config.parallel.timeout))
        store = _connect_store(rank, world_size, timeout)
        device = select_device(job.config.device, get_device().index or 0)
        world = worker.join(job, device, store=store, rank=rank, world_size=world_size)
        stderr: Any = io.StringIO()
        if world.is_main:
            stderr = _MailboxWriter(mailbox)
        with redirect_stderr(stderr):
            return worker.run(job, world, lambda: ray.get(mailbox.stop_requested.remote()))
    except Exception as error:
        ray.get(mailbox.add_report.remote(rank, FailureReport.of(error)))
        time.sleep(GRACE_SECONDS)
        raise RuntimeError("See this worker's report.") from None


def _connect_store(rank: int, world_size: int, timeout: timedelta) -> dist.Store:
    if rank:
        host, port = broadcast_from_rank_zero(None)
        return dist.TCPStore(host, port, world_size, False, timeout)
    host = ray.util.get_node_ip_address()
    family = socket.AF_INET
    if ":" in host:
        family = socket.AF_INET6
    listener = socket.create_server((host, 0), family=family)
    _, port = broadcast_from_rank_zero((host, listener.getsockname()[1]))
    return dist.TCPStore(host, port, world_size, True, timeout, master_listen_fd=listener.detach())
