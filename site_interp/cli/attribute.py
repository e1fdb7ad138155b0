"""The command that scores heads and MLPs on pairs of prompts."""

import sys
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import site_interp as si
from site_interp.cli.pair_options import Loaded, PairOptions, print_wrapped
from site_interp.data.heads import SCORE_MEANINGS, about_metric, score_columns, score_title
from site_interp.errors import TaskError, require_count

_RANDOM_DRAWS = 3
_HELD_OUT_PAIRS = 48
_FILES = ("attribution.csv", "faithfulness.csv", "attribution.html")


@dataclass(frozen=True, kw_only=True)
class Attribute(PairOptions):
    """Score every head and MLP on pairs of prompts, and write a CSV and a page."""

    method: Literal["patch", "gradient", "integrated", "gates"] | None = None
    """How components are scored. The default is integrated, which ranks them quickly. Under zero
    ablation the default is patch, which is exact.
    """
    candidates: int | None = None
    """The number of top-scoring components whose exact effects are measured. By default, the
    effects of the printed components are measured.
    """
    direction: Literal["noising", "denoising"] = "noising"
    """noising puts corrupt values into a clean run, and denoising puts clean values into a corrupt
    run.
    """
    by_position: bool = False
    """Also score each token position. If the prompts differ in length, each part of the prompts is
    scored instead.
    """
    by_name: bool = False
    """Also score each part of the prompts, whatever their lengths. --positions does so too."""
    top: int = 10
    """How many heads to print."""
    out: Path = Path("attribution")
    """A folder for attribution.csv, faithfulness.csv and attribution.html."""

    def execute(self) -> int:
        require_count("top", self.top)
        names = [*_FILES, *["by_position.csv"] * bool(self._by_position)]
        return self.run(self.out, "attribute", names, self._work)

    @property
    def _by_position(self) -> bool | str:
        return "named" if self.by_name or self.positions else self.by_position

    def _work(self, loaded: Loaded) -> None:
        found = self._attribution(loaded)
        self._print(found, loaded.published.heads if loaded.published else {})
        curve, tested_on = self._curve(loaded, found)

        settings = {
            "Pairs": f"{len(found.runs)}, from {self.pairs}",
            "Method": f"{found.method}, {self.direction}, {self.ablation} ablation",
            "Metric": found.metric,
            "Faithfulness": tested_on,
        }
        frames = {"attribution.csv": found.to_frame(), "by_position.csv": found.by_position}
        frames["faithfulness.csv"] = curve
        pages = {"attribution.html": [si.viz.attribution(found, curve, **loaded.marks)]}
        loaded.outputs.write(self.files(loaded, frames, pages, settings), tidy=True)
        print(f"Wrote {self.out / 'attribution.csv'}. Open {self.out / 'attribution.html'}")

    def _attribution(self, loaded: Loaded) -> "si.Attribution":
        from site_interp.attribution.attribute import with_effects

        options = self._scoring(loaded)
        options.update(by_position=self._by_position, limit=self.limit)
        found = si.attribute(loaded.model, loaded.pairs, candidates=self.candidates, **options)
        if self.candidates is None:
            return with_effects(loaded.model, loaded.pairs, found, self.top, **self.engine())
        return found

    def _scoring(self, loaded: Loaded) -> dict[str, Any]:
        return loaded.options | self.engine() | {"method": self.method, "direction": self.direction}

    def _curve(self, loaded: Loaded, found: "si.Attribution") -> tuple[Any, str]:
        """Return the ranking's faithfulness on unseen pairs, and a sentence that describes them."""
        from site_interp.data.held_out import new_pairs, split_pairs

        pairs = loaded.pairs
        others: Any = pairs
        options = self.engine()
        try:
            if loaded.draw:
                others = new_pairs(loaded.draw, pairs, _HELD_OUT_PAIRS, self.seed)
                about = f"It is tested on {len(others)} other pairs."
            elif isinstance(pairs, si.Task):
                options["limit"] = self.limit
                about = "It is tested on the task's test items."
            else:
                pairs = pairs[: self.limit]
                half, others = split_pairs(pairs, max(1, len(pairs) // 2), self.seed)
                scoring = self._scoring(loaded)
                scoring.update(method=found.method, check=False)
                found = si.attribute(loaded.model, half, candidates=0, **scoring)
                about = f"Heads are ranked on {len(half)} pairs and tested on {len(others)} others."
            curve = si.faithfulness(loaded.model, others, found, draws=_RANDOM_DRAWS, **options)
            return curve, about
        except TaskError as error:
            warnings.warn(f"There is no faithfulness curve. {error}", stacklevel=1)
            return None, f"There is no curve. {error}"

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
                print_wrapped(f"{title}: {SCORE_MEANINGS[method]}")
        if found.metric == "nll":
            print(about_metric(found.metric))
        print_wrapped(found.rounding)
        sys.stdout.flush()


def _print_table(columns: dict[str, list[str]]) -> None:
    widths = [max(map(len, [title, *cells])) + 3 for title, cells in columns.items()]
    titles = list(columns)
    for line in (titles, *zip(*columns.values(), strict=True)):
        print("".join(map(str.ljust, line, widths)).rstrip())
    print()
