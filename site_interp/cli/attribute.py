"""The command that scores heads and MLPs on pairs of prompts."""

import textwrap
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import site_interp as si
from site_interp.cli.pair_options import PairOptions
from site_interp.data.heads import SCORE_MEANINGS, score_columns, score_title
from site_interp.errors import TaskError, require_count

_RANDOM_DRAWS = 3
_HELD_OUT_PAIRS = 48
_FILES = ("attribution.csv", "faithfulness.csv", "attribution.html")


@dataclass(frozen=True, kw_only=True)
class Attribute(PairOptions):
    """Score every head and MLP on pairs of prompts, and write a CSV and a page."""

    method: Literal["patch", "gradient", "integrated", "gates"] | None = None
    """By default integrated, which ranks quickly; or, under zero ablation, patch, the exact one."""
    candidates: int | None = None
    """Give the exact effects of so many of the highest components. By default of those shown."""
    direction: Literal["noising", "denoising"] = "noising"
    """Corrupt a clean run, or mend a corrupt one."""
    by_position: bool = False
    """Also score each position: all where the prompts have one length, and else the named ones."""
    by_name: bool = False
    """Also score the named positions, whatever the lengths."""
    positions: tuple[str, ...] = ()
    """Columns that name positions, which are then scored. Each holds a word of the clean prompt."""
    top: int = 10
    """How many heads to print."""
    out: Path = Path("attribution")
    """A folder for attribution.csv, faithfulness.csv and attribution.html."""

    def execute(self) -> int:
        require_count("top", self.top)
        by_position = "named" if self.by_name or self.positions else self.by_position
        names = [*_FILES, "by_position.csv"] if by_position else _FILES
        outputs = self.outputs(self.out, "attribute", "attribution", names)
        model, name, pairs, circuit, published, options = self.open()
        found = self._attribution(model, pairs, options | {"by_position": by_position})
        known = published.heads if published else {}
        self._print(found, known)
        if circuit:
            held_out = circuit.pairs(_HELD_OUT_PAIRS, f"{self.seed}/held out")
            curve = self._faithfulness(model, held_out, found, limit=None)
        else:
            curve = self._faithfulness(model, pairs, found, self.limit)

        settings: dict[str, object] = {
            "Model": name,
            "Pairs": f"{len(found.runs)}, from {self.pairs}",
            "Method": f"{found.method}, {self.direction}, {self.ablation} ablation",
            "Metric": found.metric,
            "Faithfulness": "on other pairs" if circuit else "on the pairs that gave the scores",
        }
        if self.injection:
            settings["Edit"] = self.injection
        if published:
            settings["Published heads"] = published.credit
        files = _files(found, curve, known, f"{pairs.name} on {name}", settings)
        outputs.write(files, tidy=True)
        print(f"\nWrote {self.out / 'attribution.csv'}. Open {self.out / 'attribution.html'}")
        return 0

    def position_columns(self) -> dict[str, Any]:
        return {"positions": self.positions or None}

    def _attribution(self, model: Any, pairs: Any, options: dict[str, Any]) -> "si.Attribution":
        from site_interp.attribution.attribute import with_effects

        options.update(method=self.method, candidates=self.candidates, direction=self.direction)
        found = si.attribute(model, pairs, limit=self.limit, **options, **self.engine())
        if self.candidates is None:
            return with_effects(model, pairs, found, self.top, **self.engine())
        return found

    def _faithfulness(self, model: Any, pairs: Any, found: Any, limit: int | None) -> Any:
        options = self.engine()
        try:
            return si.faithfulness(model, pairs, found, draws=_RANDOM_DRAWS, limit=limit, **options)
        except TaskError as error:
            warnings.warn(f"There is no faithfulness curve. {error}", stacklevel=1)
            return None

    def _print(self, found: "si.Attribution", known: dict[tuple[int, int], str]) -> None:
        means = found.runs.mean(numeric_only=True).drop("shown")
        runs = " and ".join(f"{mean:.3f} on {side} runs" for side, mean in means.items())
        print(f"{found.metric} over {len(found.runs)} pairs: {runs}\n")
        rows = found.to_frame().dropna(subset="head").head(self.top)
        columns = score_columns(rows)
        if known:
            heads = zip(rows["layer"], rows["head"], strict=True)
            columns["Published as"] = [known.get(head, "") for head in heads]
        _print_table(columns)
        for method in dict.fromkeys([found.method, "patch"]):
            if (title := score_title(method)) in columns:
                print(textwrap.fill(f"{title}: {SCORE_MEANINGS[method]}", 100))


def _files(
    found: "si.Attribution", curve: Any, known: Any, title: str, settings: dict[str, object]
) -> dict[str, bytes]:
    from site_interp.viz.export import report_page
    from site_interp.viz.tables import to_csv

    files = {"attribution.csv": to_csv(found.to_frame()).encode()}
    if found.by_position is not None:
        files["by_position.csv"] = to_csv(found.by_position).encode()
    if curve is not None:
        files["faithfulness.csv"] = to_csv(curve).encode()
    section = si.viz.attribution(found, curve, marked=known)
    files["attribution.html"] = report_page([section], title, settings, (), {}, False)
    return files


def _print_table(columns: dict[str, list[str]]) -> None:
    widths = [max(map(len, [title, *cells])) + 3 for title, cells in columns.items()]
    titles = list(columns)
    for line in (titles, *zip(*columns.values(), strict=True)):
        print("".join(map(str.ljust, line, widths)).rstrip())
    print()
