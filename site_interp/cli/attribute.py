"""The command that scores heads and MLPs on pairs of prompts."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tyro.conf import Positional

import site_interp as si
from site_interp.cli.options import DEFAULT_MODEL, EngineOptions
from site_interp.cli.user_code import defined_in, run_file
from site_interp.data import circuits
from site_interp.data.heads import head_name
from site_interp.errors import OptionError, require_count
from site_interp.files import require_writable_file, same_file, to_path, write_atomically

_RANDOM_DRAWS = 3
_HELD_OUT = 48
_PASSED_ON = (
    "method",
    "candidates",
    "ablation",
    "direction",
    "by_position",
    "limit",
    "seed",
    "bos",
)


@dataclass(frozen=True, kw_only=True)
class Attribute(EngineOptions):
    """Score every head and MLP on pairs of prompts, and write a CSV and a page."""

    pairs: Positional[str]
    """A file with the columns clean, corrupt, answer and wrong; or ioi, or greater-than."""
    model: str | None = None
    """A Hugging Face name or a folder. By default the injection's, GPT-2 for the built-in pairs,
    or else SmolLM2-135M."""
    method: Literal["patch", "gradient", "integrated", "gates"] | None = None
    """By default integrated, an estimate; or, under zero ablation, patch, which is exact."""
    candidates: int = 0
    """After an estimate, patch so many of the highest components exactly."""
    metric: str | None = None
    """logit_diff, nll, kl, or your own as FILE.py:NAME. By default the first that suits."""
    ablation: Literal["resample", "mean", "zero"] = "resample"
    """What replaces a component. mean and zero need no corrupt prompts."""
    direction: Literal["noising", "denoising"] = "noising"
    """Corrupt a clean run, or mend a corrupt one."""
    by_position: bool = False
    """Also write each position's scores. The prompts must have one length."""
    task: bool = False
    """PAIRS is a task, whose prompts stand in for pairs."""
    injection: Path | None = None
    """Run under the edit in this file."""
    include: tuple[Path, ...] = ()
    """Python files to run first, which define the class of an edit of your own."""
    limit: int | None = None
    """Use only the first pairs."""
    seed: int = 0
    """Decides the built-in pairs, the gates' steps and the random rankings."""
    space: bool = True
    """Join a prompt and its answer with a space, unless either has one there."""
    bos: bool | None = None
    """Start prompts with BOS. By default, as the checkpoint's tokenizer does."""
    top: int = 10
    """How many heads to print."""
    out: Path = Path("attribution")
    """A folder for attribution.csv, faithfulness.csv and attribution.html."""
    header: bool = True
    """Whether a row names the columns. Without one, they are clean, corrupt, answer and wrong."""
    delimiter: str | None = None
    """By default whichever of comma, semicolon and tab fits."""
    encoding: str | None = None
    """By default UTF-8, UTF-16 or Windows-1252, whichever fits."""
    sheet: str | None = None
    """The sheet of an xlsx file."""

    def execute(self) -> int:
        require_count("top", self.top)
        require_count("seed", self.seed, 0)
        circuit = None if self.task else circuits.CIRCUITS.get(self.pairs)
        pairs = circuit.pairs(seed=self.seed) if circuit else self._read()
        paths = self._paths()
        for file in self.include:
            run_file(file)
        edit = si.Edit.load(self.injection) if self.injection else None
        usual = circuits.MODEL if circuit else DEFAULT_MODEL
        name = self.model or (edit.identity.name if edit and edit.identity else usual)
        metric: Any = self.metric
        if metric and ".py:" in metric:
            metric = defined_in(metric, object)[0]
        elif circuit and name == circuits.MODEL:
            metric = metric or circuit.metric
        model = self.load(name)
        options = {key: getattr(self, key) for key in _PASSED_ON} | self.engine()
        found = si.attribute(model, pairs, metric=metric, edit=edit, **options)

        from site_interp.viz.escaping import to_csv

        scores = found.to_frame()
        for path in paths.values():  # so that the folder never mixes two runs
            path.unlink(missing_ok=True)
        write_atomically(paths["attribution.csv"], to_csv(scores))
        if found.by_position is not None:
            write_atomically(paths["by_position.csv"], to_csv(found.by_position))
        known = circuit.heads if circuit and name == circuits.MODEL else {}
        self._print(found, known)

        tested = circuit.pairs(_HELD_OUT, f"{self.seed}/held out") if circuit else pairs
        limit = None if circuit else self.limit
        curve = si.faithfulness(
            model, tested, found, draws=_RANDOM_DRAWS, limit=limit, **self.engine()
        )
        write_atomically(paths["faithfulness.csv"], to_csv(curve))
        settings = {
            "Model": name,
            "Pairs": f"{len(found.runs)}, from {self.pairs}",
            "Method": f"{found.method}, {self.direction}, {self.ablation} ablation",
            "Metric": found.metric,
            "Faithfulness": "on other pairs" if circuit else "on the pairs that gave the scores",
            **({"Edit": self.injection} if edit else {}),
            **({"Published heads": circuit.credit} if circuit and known else {}),
        }
        section = si.viz.attribution(scores, curve, metric=found.metric, marked=known)
        page = paths["attribution.html"]
        si.viz.write_report(
            [section], page, title=f"{pairs.name} on {name}", settings=settings, about_site=False
        )
        print(f"\nWrote {paths['attribution.csv']}. Open {page}")
        return 0

    def _read(self) -> Any:
        reading = {key: getattr(self, key) for key in ("header", "delimiter", "encoding", "sheet")}
        if self.task:
            return si.load_task(self.pairs, **reading)
        return si.load_pairs(self.pairs, space=self.space, **reading)

    def _paths(self) -> dict[str, Path]:
        names = ["attribution.csv", "faithfulness.csv", "attribution.html", "by_position.csv"]
        paths = {name: to_path(self.out) / name for name in names}
        for path in paths.values():
            if same_file(path, self.pairs):
                raise OptionError(f"{path} holds the pairs. Give --out a folder of its own.")
            require_writable_file(path)
        return paths

    def _print(self, found: "si.Attribution", known: dict[tuple[int, int], str]) -> None:
        means = found.runs.mean(numeric_only=True).drop("shown")
        runs = " and ".join(f"{mean:.3f} on {side} runs" for side, mean in means.items())
        print(f"{found.metric} over {len(found.runs)} pairs: {runs}\n")
        sign = "+" * found.signed
        print(f"{'head':<8}{'score':>9}{'error':>8}" + "  published as" * bool(known))
        for head in found.top(min(self.top, found.heads.numel())):
            numbers = f"{found.heads[head]:>{sign}9.3f}{found.head_errors[head]:>8.3f}"
            print(f"{head_name(*head):<8}{numbers}  {known.get(head, '')}".rstrip())
