"""What the Ray actors of a sweep ask for."""

import math
from dataclasses import dataclass

from site_interp.errors import OptionError, require_count


@dataclass(frozen=True, kw_only=True)
class Workers:
    """What a sweep's Ray actors ask for."""

    workers: int | None = None
    """Actors at once. By default as many as the GPUs allow, or one a node."""
    gpus_per_worker: float | None = None
    """By default 1, if the cluster has GPUs. With more, the model is spread over them."""
    cpus_per_worker: int | None = None
    """By default an even share of a node's."""

    def __post_init__(self) -> None:
        for name in ("workers", "cpus_per_worker"):
            require_count(name, 1 if getattr(self, name) is None else getattr(self, name))
        gpus = self.gpus_per_worker or 0
        if not 0 <= gpus < math.inf or (gpus > 1 and gpus % 1):
            raise OptionError(f"gpus_per_worker must be a whole number or below 1, not {gpus!r}.")
