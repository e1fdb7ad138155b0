"""Writing sections to a folder."""

import logging
import tempfile
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

import pandas as pd

from site_interp.errors import OptionError
from site_interp.files import PathLike, require_writable, to_path, write_atomically
from site_interp.viz.escaping import to_csv
from site_interp.viz.section import Chart, Section
from site_interp.viz.style import PLOTLY_CONFIG

FORMATS = ("html", "png", "svg", "pdf")


def save(
    sections: Iterable[Section],
    folder: PathLike,
    *,
    formats: Sequence[str] = ("html", "png"),
    folders: bool = False,
) -> list[Path]:
    """Write each chart in these formats, each table as Markdown and LaTeX, and the CSV of both.

    With `folders`, each section gets a folder, and a table or CSV is left out where another there
    holds all its rows. Returns the files. Where static images cannot be made, it warns and writes
    the rest.
    """
    if unknown := [name for name in formats if name not in FORMATS]:
        raise OptionError(f"formats may hold {', '.join(FORMATS)}, not {unknown[0]!r}.")
    require_writable(folder)
    texts: dict[Path, str] = {}
    frames: dict[Path, pd.DataFrame] = {}
    images: dict[Path, Chart] = {}
    for section in sections:
        name = section.name or next(iter(section.charts | section.tables), "")
        place = to_path(folder) / name if folders else to_path(folder)
        for name, table in (section.distinct_tables() if folders else section.tables).items():
            frames[place / f"{name}.csv"] = table.data
            texts[place / f"{name}.md"] = table.to_markdown()
            texts[place / f"{name}.tex"] = table.to_latex()
        for name, chart in section.charts.items():
            frames[place / f"{name}.csv"] = chart.data
            if "html" in formats:
                texts[place / f"{name}.html"] = chart.figure.to_html(config=PLOTLY_CONFIG)
            images |= {place / f"{name}.{kind}": chart for kind in formats if kind != "html"}
    frames = _distinct(frames) if folders else frames
    texts |= {path: to_csv(frame) for path, frame in frames.items()}
    for path, text in texts.items():
        write_atomically(path, text)
    try:
        rendered = _render(images) if images else {}
    except (
        Exception
    ) as error:  # kaleido, its browser driver and the browser each fail their own way
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        warnings.warn(
            f"No static images were written ({reason}). They need the `images` extra "
            "(pip install kaleido) and Chrome or Chromium. The other files are complete.",
            stacklevel=2,
        )
        rendered = {}
    for path, content in rendered.items():
        write_atomically(path, content)
    return [*texts, *rendered]


def _distinct(frames: dict[Path, pd.DataFrame]) -> dict[Path, pd.DataFrame]:
    """Without each frame whose rows, in any order, are all in another of its folder."""
    rows = {
        path: {frozenset(zip(frame, map(str, row), strict=True)) for row in frame.to_numpy(object)}
        for path, frame in frames.items()
    }
    kept: list[Path] = []
    for path in sorted(frames, key=lambda path: -len(rows[path])):
        if not any(other.parent == path.parent and rows[path] <= rows[other] for other in kept):
            kept.append(path)
    return {path: frame for path, frame in frames.items() if path in kept}


def _render(images: dict[Path, Chart]) -> dict[Path, bytes]:
    """All images from one browser, which is kept from fetching MathJax."""
    import kaleido

    logging.getLogger("choreographer").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        files = {path: Path(scratch) / f"{i}{path.suffix}" for i, path in enumerate(images)}
        jobs = [
            {
                "fig": images[path].figure,
                "path": file,
                "opts": {"format": path.suffix[1:], "scale": 2 if path.suffix == ".png" else 1},
            }
            for path, file in files.items()
        ]
        kaleido.write_fig_from_object_sync(jobs, kopts={"mathjax": False}, cancel_on_error=True)
        return {path: file.read_bytes() for path, file in files.items()}
