"""The far end of a sweep: it holds one model, and computes the work that it is sent."""

import shutil
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import site_interp
from site_interp.errors import SiteError
from site_interp.runs.run import Run
from site_interp.runs.store import Work


class Reply(NamedTuple):
    value: Any
    warnings: list[Warning]
    error: SiteError | None


class Worker:
    """It keeps nothing from one piece of work to the next but the model."""

    def __init__(self, model: str, options: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="site-interp-")
        self._results = Path(self._scratch.name, "results")
        quiet: dict[str, Any] = options | {"progress": False}
        self._store = Run(self._results, model, **quiet).store

    def version(self) -> str:
        return site_interp.__version__

    def settle_in(self) -> tuple[str, str]:
        """Keep all temporary files, such as offloaded weights, in one folder. Returns its place.

        A worker is killed and not stopped, so the driver has that folder removed.
        """
        import ray

        tempfile.tempdir = self._scratch.name
        return ray.get_runtime_context().get_node_id(), self._scratch.name

    def load(self) -> Reply:
        """Replies with the model's fingerprint."""
        return self._reply(self._store.source.fingerprint)

    def compute(self, work: Work) -> Reply:
        """Replies with the results' files."""
        return self._reply(lambda: self._store.results_of(work))

    def _reply(self, job: Callable[[], Any]) -> Reply:
        value = error = None
        with warnings.catch_warnings(record=True) as caught:
            try:
                value = job()
            except SiteError as fault:
                error = fault
        shutil.rmtree(self._results, ignore_errors=True)
        said = [found.message for found in caught if isinstance(found.message, UserWarning)]
        return Reply(value, list(said), error)
