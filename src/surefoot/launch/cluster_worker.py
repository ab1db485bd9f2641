"""What runs on a Ray cluster's machines: the workers, and the mailbox between them and the command."""

import io
import os
import pickle
import socket
import time
from contextlib import redirect_stderr
from datetime import timedelta
from typing import Any

import ray
import torch
import torch.distributed as dist
from ray.train.backend import Backend
from ray.train.collective import broadcast_from_rank_zero
from ray.train.torch import TorchConfig, get_device

from surefoot.launch import worker
from surefoot.launch.failures import GRACE_SECONDS, Report


class Mailbox:
    def __init__(self) -> None:
        self.text, self.stopping = "", False
        self.filed: dict[int, Report] = {}

    def exchange(self, stopping: bool) -> str:
        text, self.text, self.stopping = self.text, "", stopping
        return text

    def write(self, text: str) -> None:
        self.text += text

    def stop_requested(self) -> bool:
        return self.stopping

    def file(self, rank: int, report: Report) -> None:
        self.filed[rank] = report

    def reports(self) -> dict[int, Report]:
        return self.filed


class _Relay(io.TextIOBase):
    def __init__(self, mailbox: Any) -> None:
        self.mailbox = mailbox

    def write(self, text: str) -> int:
        ray.get(self.mailbox.write.remote(text))
        return len(text)


class _VisibleGpus(Backend):
    share_cuda_visible_devices = True


class OwnRendezvous(TorchConfig):
    """Ray's store listens on every interface. Ours listens on the address that the cluster uses."""

    @property
    def backend_cls(self) -> type:
        return _VisibleGpus


def work(given: dict[str, Any]) -> Any:
    context, mailbox = ray.train.get_context(), given["mailbox"]
    rank, size = context.get_world_rank(), context.get_world_size()
    try:
        job = pickle.loads(given["job"])
        torch.set_num_threads(given["threads"] or max(1, (os.cpu_count() or 1) // context.get_local_world_size()))
        store = _store(rank, size, timedelta(seconds=max(60, job.config.parallel.timeout)))
        world = worker.join(job, get_device(), store=store, rank=rank, world_size=size)
        with redirect_stderr(_Relay(mailbox) if world.leads else io.StringIO()):
            return worker.run(job, world, lambda: ray.get(mailbox.stop_requested.remote()))
    except Exception as error:
        ray.get(mailbox.file.remote(rank, Report.of(error)))
        time.sleep(GRACE_SECONDS)
        raise RuntimeError("See this worker's report.") from None


def _store(rank: int, size: int, timeout: timedelta) -> dist.Store:
    if rank:
        host, port = broadcast_from_rank_zero(None)
        return dist.TCPStore(host, port, size, False, timeout)
    host = ray.util.get_node_ip_address()
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = broadcast_from_rank_zero((host, listener.getsockname()[1]))[1]
    return dist.TCPStore(host, port, size, True, timeout, master_listen_fd=listener.detach())
