"""The mailbox between a cluster's workers and the command. Its process imports no torch, and so starts quickly."""

from surefoot.launch.failures import FailureReport
from surefoot.launch.progress import Progress


class Mailbox:
    """A Ray actor. It carries stderr and failure reports to the command, and a stop request to the workers.

    It also brings them the job and the command's variables, which may hold secrets. Ray logs a runtime
    environment and a `train_loop_config`.
    """

    def __init__(self) -> None:
        self.environment: dict[str, str] = {}
        self.pickled_job = b""
        self.text = ""
        self.stopping = False
        self.report_by_rank: dict[int, FailureReport] = {}
        self.progress_by_rank: dict[int, Progress] = {}

    def set_job(self, pickled_job: bytes, variables: dict[str, str]) -> None:
        self.pickled_job = pickled_job
        self.environment = variables

    def job(self) -> tuple[bytes, dict[str, str]]:
        return self.pickled_job, self.environment

    def exchange(self, stopping: bool) -> str:
        """Tells the cluster's workers whether to stop, and returns their console output since the last call."""
        self.stopping = stopping
        text = self.text
        self.text = ""
        return text

    def write(self, text: str) -> None:
        self.text += text

    def stop_requested(self) -> bool:
        return self.stopping

    def add_report(self, rank: int, report: FailureReport) -> None:
        self.report_by_rank[rank] = report

    def reports(self) -> dict[int, FailureReport]:
        return self.report_by_rank

    def set_progress(self, rank: int, progress: Progress) -> None:
        self.progress_by_rank[rank] = progress

    def progress(self) -> dict[int, Progress]:
        return self.progress_by_rank
