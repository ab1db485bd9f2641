"""How much memory a run takes, and how each worker's device is divided between its parts."""

from surefoot.memory.estimator import estimate
from surefoot.memory.plan import MemoryPlan, plan_memory
from surefoot.memory.remedies import advice
from surefoot.memory.sizes import ModelSizes, Workload

__all__ = ["MemoryPlan", "ModelSizes", "Workload", "advice", "estimate", "plan_memory"]
