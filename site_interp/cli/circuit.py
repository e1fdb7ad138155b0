"""The command that finds a circuit, and tests it on other pairs."""

import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import site_interp as si
from site_interp.cli.pair_options import Loaded, PairOptions
from site_interp.data.prompts import without_replacement
from site_interp.errors import TaskError, require_count
from site_interp.settings import CIRCUIT_STEPS

_TEST_PAIRS = 24
_FILES = ("circuit.json", "tests.csv", "nodes.csv", "faithfulness.csv", "circuit.html")


@dataclass(frozen=True, kw_only=True)
class Circuit(PairOptions):
    """Find a small set of edges that keeps a behaviour, test it on other pairs, and draw it."""

    size: int | None = None
    """So many edges. By default the fewest that keep the behaviour."""
    steps: int = CIRCUIT_STEPS
    """Of the fit."""
    out: Path = Path("circuit")
    """A folder for circuit.json, circuit.html and the tests' CSVs."""

    def execute(self) -> int:
        require_count("size", self.size, optional=True)
        require_count("steps", self.steps)
        require_count("limit", self.limit, optional=True)
        outputs = self.outputs(self.out, "circuit", "circuit", _FILES)
        loaded = self.open()
        model = loaded.model
        pairs, others = self._split(loaded)
        options = loaded.options | self.engine()
        circuit = si.find_circuit(
            model, pairs, size=self.size, steps=self.steps, limit=self.limit, **options
        )
        assert circuit.ranking is not None
        saved = {"circuit.json": circuit.to_json().encode()}
        outputs.write(saved, tidy=True)  # now, so that a test that fails does not lose the fit
        result = si.evaluate_circuit(model, others, circuit, **options)
        total = len(circuit.ranking.order)
        sizes = {min(max(1, round(len(circuit) * 2**power)), total) for power in range(-3, 4)}
        curve = si.faithfulness(model, others, circuit.ranking, ks=sorted(sizes), **options)
        print("\n".join(textwrap.fill(line, 100) for line in repr(result).splitlines()))

        settings: dict[str, object] = {
            "Model": loaded.name,
            "Pairs": f"From {self.pairs}. The tests are on {result.n} that the search never saw.",
            "Metric": f"{result.metric}, {self.ablation} ablation",
        }
        if self.injection:
            settings["Edit"] = self.injection
        if loaded.published:
            settings["Published heads"] = loaded.published.credit
        known = loaded.published.heads if loaded.published else {}
        title = f"{pairs.name} on {loaded.name}"
        outputs.write(saved | _files(result, curve, known, title, settings), tidy=True)
        print(f"\nWrote {self.out / 'circuit.json'}. Open {self.out / 'circuit.html'}")
        return 0

    def _split(self, loaded: Loaded) -> tuple[Any, Any]:
        """What the circuit is found on, and what it is tested on."""
        pairs = loaded.pairs
        if isinstance(pairs, si.Task):
            from site_interp.engine.questions import asking_test_items

            return pairs, asking_test_items(pairs, loaded.options["edit"], _TEST_PAIRS)
        if loaded.built_in:
            others = loaded.built_in.pairs(_TEST_PAIRS, f"{self.seed}/held out")
        elif len(pairs) >= 8:
            count = min(len(pairs) // 4, _TEST_PAIRS)
            others = pairs.at(without_replacement(len(pairs), count, self.seed, "circuit/test"))
        else:
            raise TaskError(
                f"{pairs.name} has {len(pairs)} pairs. Finding a circuit on some, and testing it "
                "on others, takes eight at the least."
            )
        tested = {pair.clean for pair in others}
        return pairs.at([i for i, pair in enumerate(pairs) if pair.clean not in tested]), others


def _files(
    result: "si.CircuitResult", curve: Any, known: Any, title: str, settings: dict[str, object]
) -> dict[str, bytes]:
    from site_interp.viz.export import report_page
    from site_interp.viz.tables import to_csv

    section = si.viz.circuit(result, curve, marked=known)
    frames = {"tests.csv": result.tests, "nodes.csv": result.nodes, "faithfulness.csv": curve}
    files = {name: to_csv(frame).encode() for name, frame in frames.items()}
    return files | {"circuit.html": report_page([section], title, settings, (), {}, False)}
