"""Workers on a Ray cluster. Ray Train places them, watches them and ends the group when one fails."""

import hashlib
import logging
import math
import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from uuid import uuid4

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError
from ray.train.torch import TorchTrainer
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from surefoot.config import Config
from surefoot.config.paths import with_absolute_paths, with_code_at
from surefoot.errors import InputError, RunError, first_line, log
from surefoot.internals import free_resources_by_node
from surefoot.launch.cluster_worker import ClusterAddressTorchConfig, WorkerArgs, run_worker
from surefoot.launch.failures import diagnose, with_restarts
from surefoot.launch.job import Job, StopSignal
from surefoot.launch.mailbox import Mailbox
from surefoot.launch.variables import variables_for_workers
from surefoot.runs.shared_storage import leave_marker, refuse_unshared

PING_SECONDS = 20
RELEASE_SECONDS = 3.0
"""How long to wait for Ray to free the resources of a job that has just ended."""


def run_on_cluster(job: Job, stop: StopSignal) -> Any:
    owns_connection = not ray.is_initialized()
    if owns_connection:
        try:
            ray.init(job.config.cluster, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, ValueError) as error:
            raise InputError(
                f"cluster={job.config.cluster}: no Ray cluster answers there. Start one with `ray start --head`, and "
                f"run surefoot on one of its machines. ({first_line(error)})"
            ) from None
        stop.listen()  # Ray has put in a handler of its own.
    try:
        config = with_absolute_paths(job.config)
        shared_config = with_code_at(config, lambda file: _copy_to_run_folder(file, config))
        group = _WorkerGroup(replace(job, config=shared_config), stop)
        return with_restarts(group.attempt, config.parallel.restarts, stop)
    finally:
        if owns_connection:
            ray.shutdown()


def _copy_to_run_folder(file: Path, config: Config) -> Path:
    """Copies a plug-in file, and the neighbours that it may import, into the run folder, which all machines see."""
    files = sorted(path for path in file.parent.glob("*.py") if path.is_file())
    digest = hashlib.blake2b(digest_size=6)
    for path in files:
        digest.update(path.name.encode() + path.read_bytes())
    target = Path(config.output or "", "code", digest.hexdigest())
    target.mkdir(parents=True, exist_ok=True)
    if target != file.parent:
        for path in files:
            shutil.copyfile(path, target / path.name)
    return target / file.name


def _free_by_node(resource: str, sizes: dict[str, int]) -> dict[str, int]:
    deadline = time.monotonic() + RELEASE_SECONDS
    while True:
        available = free_resources_by_node()
        free = {node: int(available.get(node, {}).get(resource, 0)) for node in sizes}
        if free == sizes or time.monotonic() > deadline:
            return free
        time.sleep(0.2)


class _WorkerGroup:
    def __init__(self, job: Job, stop: StopSignal) -> None:
        self.config = job.config
        self.pickled_job = job.pickled()
        self.stop = stop
        self.folder = Path(job.config.output or "")

        nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
        has_gpus = any("GPU" in resources for resources in nodes.values())
        self.on_gpus = self.config.device == "cuda" or (self.config.device == "auto" and has_gpus)
        self.resource = "CPU"
        if self.on_gpus:
            self.resource = "GPU"
        sizes = {node: int(resources.get(self.resource, 0)) for node, resources in nodes.items()}
        self.free = _free_by_node(self.resource, sizes)
        """Each node's free GPUs or CPUs when the run began, before its own workers took any."""
        self.busy = sum(sizes.values()) - sum(self.free.values())
        node_sizes = [size for size in self.free.values() if size]

        if self.on_gpus:
            self.resources_per_worker = 1 + self.config.vllm.gpus_per_worker
            max_workers = sum(size // self.resources_per_worker for size in node_sizes)
            self.num_workers = self.config.workers or max_workers
            self._check_num_workers(max_workers)
        else:
            self.num_workers = self.config.workers or len(node_sizes)
            self._check_num_workers(sum(node_sizes))
            workers_per_node = math.ceil(self.num_workers / len(node_sizes))
            self.resources_per_worker = max(1, min(node_sizes) // workers_per_node)

    def _check_num_workers(self, max_workers: int) -> None:
        if 0 < self.num_workers <= max_workers:
            return
        fix = "Add machines"
        if self.busy:
            fix = f"Other jobs hold {self.busy} more. Wait for them, add machines"
        raise InputError(
            f"workers={self.num_workers or 1} is more than the {max_workers} that the cluster's free {self.resource}s "
            f"hold. {fix}, or change `workers` or `device`."
        )

    def _capacity(self) -> int:
        """Returns how many workers fit on the nodes that answer a ping. Ray is slow to notice a dead node."""
        marker = leave_marker(self.folder)
        path_exists = ray.remote(num_cpus=0, max_retries=0)(lambda path: os.path.exists(path))
        node_by_ping = {}
        for node in ray.nodes():
            if node["Alive"] and node["Resources"].get(self.resource):
                on_node = NodeAffinitySchedulingStrategy(node["NodeID"], False)
                node_by_ping[path_exists.options(scheduling_strategy=on_node).remote(marker)] = node
        capacity = 0
        try:
            if not node_by_ping:
                return 0
            answered, _ = ray.wait(list(node_by_ping), num_returns=len(node_by_ping), timeout=PING_SECONDS)
            for ping in answered:
                node = node_by_ping[ping]
                with suppress(ray.exceptions.RayError):
                    if not ray.get(ping):
                        refuse_unshared(self.folder, [node["NodeManagerAddress"]])
                    size = self.free.get(node["NodeID"], int(node["Resources"][self.resource]))
                    capacity += size // self.resources_per_worker
        finally:
            marker.unlink()
        return capacity

    def attempt(self) -> Any:
        count = min(self.num_workers, self._capacity())
        if not count:
            raise RunError("No machine of the cluster is left to run a worker. The same command resumes.")
        if count < self.num_workers:
            log.warning(f"Going on with {count} of {self.num_workers} workers, since a machine does not answer.")
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), False)
        mailbox = ray.remote(num_cpus=0, scheduling_strategy=here)(Mailbox).remote()
        ray.get(mailbox.set_job.remote(self.pickled_job, variables_for_workers(self.config, os.environ)))
        name = f".ray-{uuid4().hex[:8]}"
        threads = None
        if not self.on_gpus:
            threads = self.resources_per_worker
        trainer = TorchTrainer(
            run_worker,
            train_loop_config=WorkerArgs(mailbox=mailbox, threads=threads),
            torch_config=ClusterAddressTorchConfig(),
            scaling_config=ScalingConfig(
                num_workers=count, use_gpu=self.on_gpus, resources_per_worker={self.resource: self.resources_per_worker}
            ),
            # Ray would retry wrong input too, so the decision to restart is ours.
            run_config=RunConfig(name, str(self.folder), failure_config=FailureConfig(0, controller_failure_limit=0)),
        )
        try:
            return self._fit(trainer, mailbox).return_value
        except TrainingFailedError as error:
            reports = ray.get(mailbox.reports.remote())
            dead = {rank: "was lost" for rank in getattr(error, "worker_failures", ()) if rank not in reports}
            silent = [rank for rank in range(count) if rank not in reports and rank not in dead]
            progress = ray.get(mailbox.progress.remote())
            raise diagnose(reports, dead, silent, self.config.parallel.timeout, first_line(error), progress) from None
        finally:
            ray.kill(mailbox)
            shutil.rmtree(self.folder / name, ignore_errors=True)

    def _fit(self, trainer: Any, mailbox: Any) -> Any:
        # Off the main thread, Ray Train leaves Ctrl-C to us.
        pool = ThreadPoolExecutor(1)
        fitting = pool.submit(trainer.fit)
        pool.shutdown(wait=False)
        while True:
            done = fitting.done()
            sys.stderr.write(ray.get(mailbox.exchange.remote(self.stop())))
            sys.stderr.flush()
            if done:
                return fitting.result()
            time.sleep(0.3)
