"""The `code` reward: run a completion's code against tests, in a sandbox. See docs/rewards/code.md."""

from surefoot.rewards.code.gold import is_tests
from surefoot.rewards.code.grader import check_gold, check_options, grade, time_needed

__all__ = ["check_gold", "check_options", "grade", "is_tests", "time_needed"]
