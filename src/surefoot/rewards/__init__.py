"""Reward functions, run in processes that can be killed. Those processes import this package, so it stays light."""

from surefoot.rewards.base import Sample
from surefoot.rewards.failure_log import FailureLog
from surefoot.rewards.outcomes import AGENT, failure_of, status, total, with_rewards, within_range

__all__ = [
    "AGENT",
    "FailureLog",
    "Sample",
    "failure_of",
    "status",
    "total",
    "with_rewards",
    "within_range",
]
