"""The cause of a failure is kept. NCCL's messages are in the form that its users have reported."""

import queue
import threading
import time

import pytest
import torch
import torch.distributed as dist
from tiny import ALONE

from surefoot import RunError
from surefoot.device import is_out_of_memory
from surefoot.launch import progress
from surefoot.launch.failures import FailureReport, WorkersLost, diagnose
from surefoot.launch.progress import Progress
from surefoot.learner.microbatches import MicrobatchRunner, OutOfMemoryInCollective


def nccl_error(kind, last_error):
    first = "NCCL error in: NCCLUtils.hpp:317, unhandled error (run with NCCL_DEBUG=INFO for details)"
    return dist.DistBackendError(f"{first}\n{kind}: A call failed.\nLast error:\n{last_error}")


NCCL_OUT_OF_MEMORY = nccl_error("ncclUnhandledCudaError", "Cuda failure 2 'out of memory'")
PEER_IS_GONE = nccl_error("ncclRemoteError", "socketProgress: Connection closed by remote peer")
TIMED_OUT = FailureReport.of(RuntimeError("[gloo] Timed out waiting 600000ms for recv operation to complete"))
OUT_OF_MEMORY = [
    torch.AcceleratorError("CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported"),
    RuntimeError("CUDA driver error: out of memory"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
    RuntimeError("Triton Error [CUDA]: out of memory"),
    NCCL_OUT_OF_MEMORY,
    nccl_error("ncclUnhandledCudaError", "Failed to CUDA calloc 10485760 bytes"),
]


def cause_when_worker_1_raises(error):
    return diagnose({0: FailureReport.of(PEER_IS_GONE), 1: FailureReport.of(error)}, {}, [], 600)


@pytest.mark.parametrize("error", OUT_OF_MEMORY)
def test_every_librarys_lack_of_memory_halves_the_budget(error):
    runner = MicrobatchRunner(ALONE, budget=100, longest=10, lockstep=False)

    def work(budget):
        if budget > 25:
            raise error
        return budget

    assert runner.run_within_memory(lambda: runner.budget, work) == 25
    outside_a_pass = cause_when_worker_1_raises(error)
    assert isinstance(outside_a_pass, RunError) and str(outside_a_pass).startswith("Out of memory")


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("CUDA error: an illegal memory access was encountered"),
        RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED"),
        RuntimeError("out of resource: shared memory, Required: 131072, Hardware limit: 101376"),
        RunError("vLLM died: CUDA out of memory"),
        PEER_IS_GONE,
    ],
)
def test_other_errors_are_not_taken_for_it(error):
    assert not is_out_of_memory(error)


def test_nccls_lack_of_memory_in_a_sharded_pass_restarts_with_half_the_budget():
    def work(_):
        raise NCCL_OUT_OF_MEMORY

    with pytest.raises(OutOfMemoryInCollective) as raised:
        MicrobatchRunner(ALONE, budget=100, longest=10, lockstep=True).run_within_memory(lambda: None, work)
    cause = cause_when_worker_1_raises(raised.value)
    assert raised.value.budget == 50 and not cause.uses_restart
    assert "Cuda failure 2 'out of memory'" in str(cause)


@pytest.mark.parametrize(
    ("kind", "last_error", "outcome", "words"),
    [
        ("ncclUnhandledCudaError", "Cuda failure 2 'out of memory'", RunError, "Lower batch.tokens"),
        ("ncclSystemError", "Error while creating shared memory segment /dev/shm/nccl-EoOvZr", RunError, "--shm-size"),
        ("ncclUnhandledCudaError", "Cuda failure 'unspecified launch failure'", WorkersLost, "Worker 1 failed"),
        ("ncclInvalidUsage", "Duplicate GPU detected", WorkersLost, "Worker 1 failed"),
    ],
)
def test_nccls_own_cause_is_quoted(kind, last_error, outcome, words):
    cause = cause_when_worker_1_raises(nccl_error(kind, last_error))
    assert type(cause) is outcome and words in str(cause) and last_error in str(cause)


def test_lost_contact_is_quoted_too_unless_a_death_explains_it():
    reports = {0: FailureReport.of(nccl_error("ncclSystemError", "socketStartConnect: No route to host"))}
    assert "No route to host" in str(diagnose(reports, {}, [], 600))
    assert str(diagnose(reports, {1: "was lost"}, [], 600)) == "Worker 1 was lost"


@pytest.mark.parametrize(
    ("reports", "dead", "silent", "expected"),
    [
        ({}, [0, 1, 3], [2], "Worker 2 hung"),  # NCCL's watchdog has aborted those that waited.
        ({}, [0], [1, 2, 3], "Worker 2 hung"),  # It has not yet got to all of them.
        ({0: TIMED_OUT}, [], [1, 2, 3], "Worker 2 hung"),
        ({0: TIMED_OUT}, [1], [2, 3], "Worker 2 hung"),
        ({}, [2], [0, 1, 3], "Worker 2 was aborted"),
    ],
)
def test_the_worker_that_the_others_waited_for_is_named(reports, dead, silent, expected):
    reached = {0: Progress(41, 600.0), 1: Progress(41, 590.0), 2: Progress(40, 700.0), 3: Progress(41, 595.0)}
    cause = diagnose(reports, dict.fromkeys(dead, "was aborted"), silent, 600, progress=reached)
    assert str(cause).partition(":")[0] == expected


def test_a_worker_that_dies_early_in_its_wait_is_itself_the_cause():
    reached = {0: Progress(41, 20.0), 1: Progress(40, 30.0)}
    assert str(diagnose({}, {0: "was aborted"}, [1], 600, progress=reached)) == "Worker 0 was aborted"


def test_progress_counts_the_collectives_of_every_group(monkeypatch):
    monkeypatch.setattr(progress, "INTERVAL_SECONDS", 0.01)
    sent = queue.Queue()

    def send(reached):
        sent.put(reached)
        if reached.idle_seconds > 0.05:
            threading.Event().wait()  # The thread has no end of its own.

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        other_group = dist.new_group([0])
        before = progress.collectives_entered()
        dist.all_reduce(torch.ones(1))
        dist.all_reduce(torch.ones(1), group=other_group)
        started = time.monotonic()
        progress.report_progress(send)
        reached = sent.get(timeout=10)
        while reached.idle_seconds <= 0.05:
            reached = sent.get(timeout=10)
    finally:
        dist.destroy_process_group()
    assert reached.collectives == before + 2
    assert reached.idle_seconds < time.monotonic() - started
