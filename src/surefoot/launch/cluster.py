"""Workers on a Ray cluster. Ray Train places them, watches them and ends the group when one fails."""

import hashlib
import logging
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
from surefoot.launch.cluster_worker import Mailbox, OwnRendezvous, work
from surefoot.launch.failures import diagnose, with_restarts
from surefoot.launch.job import Job, StopSignal

PING_SECONDS = 20


def run_on_cluster(job: Job, stop: StopSignal) -> Any:
    connects = not ray.is_initialized()
    if connects:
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
        group = _Group(replace(job, config=with_code_at(config, lambda file: _ship(file, config))), stop)
        return with_restarts(group.attempt, config.parallel.restarts, stop)
    finally:
        if connects:
            ray.shutdown()


def _ship(file: Path, config: Config) -> Path:
    """Copies a plug-in file, and the neighbours that it may import, into the run folder, which all machines see."""
    files = sorted(path for path in file.parent.glob("*.py") if path.is_file())
    digest = hashlib.blake2b(b"".join(path.name.encode() + path.read_bytes() for path in files), digest_size=6)
    target = Path(config.output or "", "code", digest.hexdigest())
    target.mkdir(parents=True, exist_ok=True)
    for path in files if target != file.parent else ():
        shutil.copyfile(path, target / path.name)
    return target / file.name


class _Group:
    def __init__(self, job: Job, stop: StopSignal) -> None:
        self.config, self.pickled, self.stop = job.config, job.pickled(), stop
        self.folder = Path(job.config.output or "")
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        self.on_gpus = self.config.device == "cuda" or (self.config.device == "auto" and any("GPU" in n for n in nodes))
        self.resource = "GPU" if self.on_gpus else "CPU"
        sizes = [int(node[self.resource]) for node in nodes if node.get(self.resource, 0) >= 1]
        gpus = 1 + self.config.vllm.gpus_per_worker
        room = sum(size // gpus for size in sizes) if self.on_gpus else sum(sizes)
        self.wanted = self.config.workers or (room if self.on_gpus else len(sizes))
        if not 0 < self.wanted <= room:
            raise InputError(
                f"workers={self.wanted or 1} is more than the {room} that the cluster's {self.resource}s hold. Add "
                "machines, or change `workers` or `device`."
            )
        self.each = gpus if self.on_gpus else max(1, min(sizes) // -(-self.wanted // len(sizes)))

    def _capacity(self) -> int:
        """Workers that fit the machines which answer now. Ray itself takes a while to give one up."""
        self.folder.mkdir(parents=True, exist_ok=True)
        mark = self.folder / f".shared-{uuid4().hex}"
        mark.touch()
        sees = ray.remote(num_cpus=0, max_retries=0)(lambda path: os.path.exists(path))
        pings = {
            sees.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], False)).remote(mark): node
            for node in ray.nodes()
            if node["Alive"] and node["Resources"].get(self.resource)
        }
        capacity = 0
        try:
            for ping in ray.wait(list(pings), num_returns=len(pings), timeout=PING_SECONDS)[0] if pings else ():
                with suppress(ray.exceptions.RayError):
                    if not ray.get(ping):
                        raise InputError(
                            f"output={self.folder} is not shared storage: {pings[ping]['NodeManagerAddress']} does not "
                            "see it. Choose a folder that every machine mounts at the same path."
                        )
                    capacity += int(pings[ping]["Resources"][self.resource]) // self.each
        finally:
            mark.unlink()
        return capacity

    def attempt(self) -> Any:
        count = min(self.wanted, self._capacity())
        if not count:
            raise RunError("No machine of the cluster is left to run a worker. The same command resumes.")
        if count < self.wanted:
            log.warning(f"Going on with {count} of {self.wanted} workers, since a machine does not answer.")
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), False)
        mailbox = ray.remote(num_cpus=0, scheduling_strategy=here)(Mailbox).remote()
        name = f".ray-{uuid4().hex[:8]}"
        trainer = TorchTrainer(
            work,
            train_loop_config={"job": self.pickled, "mailbox": mailbox, "threads": None if self.on_gpus else self.each},
            torch_config=OwnRendezvous(),
            scaling_config=ScalingConfig(
                num_workers=count, use_gpu=self.on_gpus, resources_per_worker={self.resource: self.each}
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
            raise diagnose(reports, dead, silent, self.config.parallel.timeout, first_line(error)) from None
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
