"""Reward functions, run in processes that can be killed. Those processes import this package, so it stays light."""

from surefoot.rewards.base import Sample
from surefoot.rewards.outcomes import AGENT, FailureLog, has_failed, status, total, within_range

__all__ = [
    "AGENT",
    "FailureLog",
    "Sample",
    "has_failed",
    "status",
    "total",
    "within_range",
]
