"""Parsing a command line, and turning what goes wrong into one line and an exit status."""

import io
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import tyro

from site_interp.cli import answers, commands, heads, inspection, study, sweep
from site_interp.errors import SiteError, ran_out_of_memory

T = TypeVar("T")
_COMMANDS: dict[str, Any] = {
    "demo": study.Demo,
    "tasks": commands.Tasks,
    "check": commands.Check,
    "fit": commands.Fit,
    "evaluate": answers.Evaluate,
    "generate": answers.Generate,
    "inspect": inspection.Inspect,
    "heads": heads.Heads,
    "study": study.Study,
    "sweep": sweep.Sweep,
}
_STYLE = (tyro.conf.OmitArgPrefixes,)


def main(args: Sequence[str] | None = None) -> int:
    """Run `site-interp`, and return its exit status."""

    def parse() -> Any:
        return tyro.extras.subcommand_cli_from_dict(
            _COMMANDS,
            prog="site-interp",
            description="Which attention heads do a task? Soft Injection of Task Embeddings.",
            args=args,
            config=_STYLE,
        )

    return _guarded(lambda: parse().execute())


def run_script(options: type[T], script: Callable[[T], int], description: str | None) -> NoReturn:
    """Fill a dataclass from the command line, run `script` on it, and exit as the command does."""
    sys.exit(_guarded(lambda: script(tyro.cli(options, description=description, config=_STYLE))))


def _guarded(action: Callable[[], int]) -> int:
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every terminal has α
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _say("warning", message)
        try:
            return action()
        except SiteError as error:
            _say("error", error)
            return 1
        except (RuntimeError, MemoryError) as error:
            if not ran_out_of_memory(error):
                raise
            _say(
                "error",
                "Out of memory. Try --dtype bfloat16, --quantization nf4 or --device-map auto.",
            )
            return 1
        except KeyboardInterrupt:
            _say("stopped", "interrupted")
            return 130
        except BrokenPipeError:  # as in `site-interp tasks | head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141


def _say(kind: str, message: object) -> None:
    print(f"{kind}: {' '.join(str(message).splitlines())}", file=sys.stderr)
