"""Showing progress, with bars on a terminal and with occasional lines in a log.

Inside `overall` there is only one bar, whose unit is estimated seconds. The bars of single jobs
then only supply the text that says what is being done.
"""

import io
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

from tqdm import tqdm

_SHOWN = ContextVar("progress", default=True)
_OVERALL = ContextVar["_Overall | None"]("overall", default=None)
_LISTENER = ContextVar[Callable[[str], None] | None]("listener", default=None)
_LOGGED: list["_Lines"] = []  # the bars that are open in a log; only the first one writes
_QUIET_SECONDS = 30
_TRUST_SECONDS = 30  # after this much work, the measured pace counts as much as the estimate


def say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    minutes = round(seconds / 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60:02} min"
    return f"{minutes} min" if seconds >= 90 else f"{max(1, round(seconds))} s"


@contextmanager
def _setting(variable: ContextVar[Any], value: object) -> Iterator[None]:
    before = variable.set(value)
    try:
        yield
    finally:
        variable.reset(before)


def showing_progress(show: bool) -> AbstractContextManager[None]:
    """Show bars inside the block only if this block and all enclosing blocks allow them."""
    return _setting(_SHOWN, bool(show) and _SHOWN.get())


def progress_bar(label: str, total: int | None, unit: str = "it", *, show: bool = True) -> Any:
    """Return a bar: a context with tqdm's `update` and `set_postfix`, which clears itself."""
    if not (show and _SHOWN.get()):
        return _Counter(label, total)
    if whole := _OVERALL.get():
        return _Counter(label, total, whole.draw)
    if listener := _LISTENER.get():
        return _Counter(label, total, listener)
    if _is_watched():
        return drawn_bar(desc=label, total=total, unit=unit)
    return _Lines(label, total)


def progress_to(listener: Callable[[str], None]) -> AbstractContextManager[None]:
    """Give each bar's state to a function as a line of text, in place of drawing the bar."""
    return _setting(_LISTENER, listener)


@contextmanager
def overall(seconds: float, show: bool = True) -> Iterator[None]:
    """Show one bar for work that is estimated to take `seconds`. `part_of_overall` advances it."""
    whole = _Overall(seconds) if show and seconds and _SHOWN.get() else None
    before = _OVERALL.set(whole)
    try:
        yield
    finally:
        _OVERALL.reset(before)
        if whole and whole.bar is not None:
            whole.bar.close()


@contextmanager
def part_of_overall(estimate: Callable[[], float]) -> Iterator[None]:
    """Mark one part of the overall work. `estimate` gives its seconds, if there is a bar."""
    whole = _OVERALL.get()
    if whole:
        whole.begin(estimate())
    yield
    if whole:
        whole.end()


def shows_bars() -> bool:
    """Tell whether another library may draw a bar of its own now."""
    return _SHOWN.get() and _is_watched() and not (_OVERALL.get() or _LISTENER.get())


class _Counter:
    """A bar that is not drawn. It passes its state to `tell`, if that is given."""

    def __init__(
        self, label: str, total: int | None, tell: Callable[[str], None] | None = None
    ) -> None:
        self.label = label
        self.total = total
        self.done = 0
        self._tell = tell

    def __enter__(self) -> "_Counter":
        return self

    def __exit__(self, *error: object) -> None:
        """There is nothing to clear."""

    def __str__(self) -> str:
        return f"{self.label}: {self.done:,}" + (f" of {self.total:,}" if self.total else "")

    def update(self, count: int = 1) -> None:
        self.done += count
        if self._tell:
            self._tell(str(self))

    def set_postfix(self, **figures: object) -> None:
        """Ignore the figures, which only a drawn bar shows."""


class _Lines(_Counter):
    """A bar that is written to a log as occasional lines."""

    def __enter__(self) -> "_Lines":
        _LOGGED.append(self)
        self._log = _Log()
        return self

    def __exit__(self, *error: object) -> None:
        _LOGGED.remove(self)

    def update(self, count: int = 1) -> None:
        self.done += count
        if _LOGGED[0] is self:
            self._log.write(self.done / self.total if self.total else None, str(self))


class _Log:
    """A writer of at most one line for each tenth of the work, never in quick succession."""

    def __init__(self) -> None:
        self._start = self._last = time.monotonic()
        self._tenth = 0

    def write(self, share: float | None, line: str) -> None:
        now = time.monotonic()
        if share is None:  # the total is unknown, so the gaps between lines double
            due = now - self._last >= self._last - self._start
        else:
            due = int(10 * share) > self._tenth
        if due and now - self._last >= _QUIET_SECONDS:
            self._last = now
            self._tenth = int(10 * (share or 0))
            say(line)


class _Overall:
    """The one bar of a long job, which corrects its estimate by the pace so far."""

    def __init__(self, total: float) -> None:
        self._total = total
        self._done = 0.0
        self._part = 0.0
        self._pace = 1.0  # real seconds per estimated second
        self._start = self._part_start = time.monotonic()
        self._log = _Log()
        form = "{percentage:3.0f}%|{bar:20}| {elapsed}, {desc}"
        self.bar = drawn_bar(total=1.0, bar_format=form, miniters=0) if _is_watched() else None

    def begin(self, seconds: float) -> None:
        self._part = seconds
        self._part_start = time.monotonic()

    def end(self) -> None:
        self._done += self._part
        self._part = 0
        spent = time.monotonic() - self._start
        self._pace = (spent + _TRUST_SECONDS) / (self._done + _TRUST_SECONDS)
        self.draw("")

    def draw(self, doing: str) -> None:
        """Show the progress. Within a part of the work, it is estimated from the elapsed time."""
        done = self._done + min(self._part, (time.monotonic() - self._part_start) / self._pace)
        share = min(done / self._total, 0.99)
        left = f"about {duration(max(0, self._total - done) * self._pace)} left"
        line = f"{left}. {doing}".strip()
        if self.bar is None:
            self._log.write(share, f"{share:.0%} done, {line}")
        else:
            self.bar.set_description_str(line, refresh=False)
            self.bar.update(share - self.bar.n)


def _is_watched() -> bool:
    return sys.stderr.isatty() or _in_notebook()


def _in_notebook() -> bool:
    """Tell whether a Jupyter kernel is running. A script may import IPython, but has no kernel."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def drawn_bar(*args: Any, **options: Any) -> Any:
    """Return a tqdm bar that clears itself."""
    kind = _NotebookBar if _in_notebook() else tqdm
    return kind(*args, **options | {"leave": False})


class _NotebookBar(tqdm):
    """A bar shown as an updated line of output. A closed widget would show an error on reload."""

    _output: Any = None

    def __init__(self, *args: Any, **options: Any) -> None:
        options.update(file=io.StringIO(), ncols=100, ascii=False)
        super().__init__(*args, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:  # type: ignore[override]
        from IPython.display import display

        line = str(self) if msg is None else msg
        shown = {"text/plain": line} if line else {"text/html": "", "text/plain": ""}
        if self._output is None:
            self._output = display(shown, raw=True, display_id=True)
        else:
            self._output.update(shown, raw=True)
        return True
