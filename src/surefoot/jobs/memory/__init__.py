"""How much memory a run takes, and how each worker's device is divided between its parts."""

from surefoot.jobs.memory.estimator import estimate
from surefoot.jobs.memory.plan import MemoryPlan, plan_memory
from surefoot.jobs.memory.remedies import advice
from surefoot.jobs.memory.sizes import ModelSizes, Workload

__all__ = ["MemoryPlan", "ModelSizes", "Workload", "advice", "estimate", "plan_memory"]
