"""Plan files: several models, defenses and data sets under the same attacks and gates."""

from robust_det.plans.running import PlanOutcome, run_plan

__all__ = ["PlanOutcome", "run_plan"]
