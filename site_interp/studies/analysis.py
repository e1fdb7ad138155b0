"""All studies' evaluations in one sweep."""

from collections.abc import Sequence

from site_interp.data.task import Task
from site_interp.runs.run import Run
from site_interp.studies.comparisons import agnostic_trials, hard_trials
from site_interp.studies.dynamics import checkpoint_trials
from site_interp.studies.transfer import transfer_trials


def prepare(run: Run, tasks: Sequence[Task]) -> None:
    """Compute what every study but the ablations needs.

    Asking study by study gives the same results, but computes each test prompt's prefix again.
    """
    studies = (agnostic_trials, hard_trials, transfer_trials, checkpoint_trials)
    run.score([trial for study in studies for trial in study(run, tasks)])
