"""The paper's questions, each answered as a DataFrame from a `Run`."""

from site_interp.studies.ablation import ablations
from site_interp.studies.alphas import alpha_distribution, shared_alpha
from site_interp.studies.comparisons import (
    across_models,
    hard_injection,
    main_results,
    task_agnostic,
)
from site_interp.studies.dynamics import training_dynamics
from site_interp.studies.everything import prepare
from site_interp.studies.requests import Failed, Fit, Trial
from site_interp.studies.transfer import cross_task

__all__ = [
    "Failed",
    "Fit",
    "Trial",
    "ablations",
    "across_models",
    "alpha_distribution",
    "cross_task",
    "hard_injection",
    "main_results",
    "prepare",
    "shared_alpha",
    "task_agnostic",
    "training_dynamics",
]
