"""Reward functions, run in processes that can be killed. Those processes import this package, so it stays light."""

from surefoot.rewards.base import Sample
from surefoot.rewards.graders import Graders
from surefoot.rewards.names import is_function, reward_names
from surefoot.rewards.outcomes import AGENT, FailureLog, has_failed, status, total, within_range

__all__ = [
    "AGENT",
    "FailureLog",
    "Graders",
    "Sample",
    "has_failed",
    "is_function",
    "reward_names",
    "status",
    "total",
    "within_range",
]
