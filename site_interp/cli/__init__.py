"""The `site-interp` command, and the options that it shares with the scripts in `analyses/`.

Nothing here imports torch before a command runs, so that `--help` is quick.
"""

from site_interp.cli.entry import main, run_script
from site_interp.cli.options import (
    CompareOptions,
    EngineOptions,
    HeadOptions,
    PlannedOptions,
    StudyOptions,
)

__all__ = [
    "CompareOptions",
    "EngineOptions",
    "HeadOptions",
    "PlannedOptions",
    "StudyOptions",
    "main",
    "run_script",
]
