"""Writing sections to a folder."""

import logging
import tempfile
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

from site_interp.errors import OptionError
from site_interp.files import PathLike, require_writable, to_path, write_atomically
from site_interp.viz.escaping import to_csv
from site_interp.viz.section import Chart, Section

FORMATS = ("html", "png", "svg", "pdf")


def save(
    sections: Iterable[Section], folder: PathLike, *, formats: Sequence[str] = ("html", "png")
) -> list[Path]:
    """Write each chart in these formats, each table as Markdown and LaTeX, and the CSV of both.

    Returns the files. Where static images cannot be made, it warns and writes the rest.
    """
    if unknown := [name for name in formats if name not in FORMATS]:
        raise OptionError(f"formats may hold {', '.join(FORMATS)}, not {unknown[0]!r}.")
    require_writable(folder)
    written: list[Path] = []

    def write(name: str, content: str | bytes) -> None:
        written.append(to_path(folder) / name)
        write_atomically(written[-1], content)

    images: dict[str, Chart] = {}
    for section in sections:
        for name, table in section.tables.items():
            write(f"{name}.csv", table.to_csv())
            write(f"{name}.md", table.to_markdown())
            write(f"{name}.tex", table.to_latex())
        for name, chart in section.charts.items():
            write(f"{name}.csv", to_csv(chart.data))
            if "html" in formats:
                write(f"{name}.html", chart.figure.to_html(config={"displaylogo": False}))
            images |= {f"{name}.{suffix}": chart for suffix in formats if suffix != "html"}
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
    for name, content in rendered.items():
        write(name, content)
    return written


def _render(images: dict[str, Chart]) -> dict[str, bytes]:
    """All images from one browser, which is kept from fetching MathJax."""
    import kaleido

    logging.getLogger("choreographer").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        jobs = [
            {
                "fig": chart.figure,
                "path": Path(scratch) / name,
                "opts": {
                    "format": Path(name).suffix[1:],
                    "scale": 2 if name.endswith("png") else 1,
                },
            }
            for name, chart in images.items()
        ]
        kaleido.write_fig_from_object_sync(jobs, kopts={"mathjax": False}, cancel_on_error=True)
        return {name: (Path(scratch) / name).read_bytes() for name in images}
