"""The command that finds a circuit, and tests it on other pairs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import site_interp as si
from site_interp.cli.pair_options import Loaded, PairOptions, print_wrapped
from site_interp.data.edges import READABLE_EDGES
from site_interp.errors import TaskError, require_count
from site_interp.files import require_room
from site_interp.settings import CIRCUIT_STEPS

_TEST_PAIRS = 24
_FEWEST_PAIRS = 8
_FILES = ("circuit.json", "tests.csv", "nodes.csv", "faithfulness.csv", "circuit.html")


@dataclass(frozen=True, kw_only=True)
class Circuit(PairOptions):
    """Find a small set of edges that keeps a behaviour, test it on other pairs, and draw it."""

    size: int | None = None
    """The number of edges in the circuit. The default is the fewest that keep the behaviour."""
    steps: int = CIRCUIT_STEPS
    """The number of steps in the fit that ranks the edges."""
    out: Path = Path("circuit")
    """A folder for circuit.json, circuit.html and the tests' CSVs."""

    def execute(self) -> int:
        require_count("size", self.size, optional=True)
        require_count("steps", self.steps)
        return self.run(self.out, "circuit", _FILES, self._work)

    def _work(self, loaded: Loaded) -> None:
        from site_interp.attribution.circuit_file import expected_bytes
        from site_interp.models.wiring import graph_of

        model = loaded.model
        require_room(loaded.outputs.folder, expected_bytes(graph_of(model)))
        pairs, others = self._split(loaded)
        options = loaded.options | self.engine()
        searching: dict[str, Any] = {"size": self.size, "steps": self.steps, "limit": self.limit}
        circuit = si.find_circuit(model, pairs, **searching, **options)
        saved = {"circuit.json": circuit.to_json().encode()}
        loaded.outputs.write(saved, tidy=True)  # now, so that a failing test does not lose the fit

        result, curve = _tested(loaded, others, circuit)

        about = f"From {self.pairs}. The tests use {result.n} pairs that the search never saw."
        section = si.viz.circuit(result, curve, **loaded.marks)
        frames = {"tests.csv": result.tests, "nodes.csv": result.nodes, "faithfulness.csv": curve}
        settings = {"Pairs": about, "Metric": f"{result.metric}, {self.ablation} ablation"}
        files = self.files(loaded, frames, {"circuit.html": [section]}, settings)
        loaded.outputs.write(saved | files, tidy=True)
        print(f"Wrote {self.out / 'circuit.json'}. Open {self.out / 'circuit.html'}")

    def _split(self, loaded: Loaded) -> tuple[Any, Any]:
        """Return what the circuit is found on, and what it is tested on."""
        from site_interp.attribution.setup import require_usable
        from site_interp.data.held_out import new_pairs, split_pairs

        pairs = others = loaded.pairs
        if loaded.draw:
            others = new_pairs(loaded.draw, pairs, _TEST_PAIRS, self.seed)
        elif isinstance(pairs, si.Pairs):
            if len(pairs) < _FEWEST_PAIRS:
                raise TaskError(
                    f"{pairs.name} has {len(pairs)} pairs. Finding a circuit on some, and testing "
                    "it on others, takes eight at the least. Add more pairs."
                )
            pairs, others = split_pairs(pairs, min(len(pairs) // 4, _TEST_PAIRS), self.seed)
        require_usable(loaded.model, others, loaded.options)
        return pairs, others


def _tested(loaded: Loaded, pairs: Any, circuit: "si.Circuit") -> tuple["si.CircuitResult", Any]:
    """Print the circuit's tests, and return them with its nodes' worth and its ranking's curve."""
    from site_interp.attribution.circuit_evaluation import (
        circuit_tests,
        curve_at,
        held_out_experiment,
    )
    from site_interp.attribution.node_worth import with_node_worth

    assert circuit.origin is not None
    assert circuit.ranking is not None
    options = loaded.options | {"limit": _TEST_PAIRS if isinstance(pairs, si.Task) else None}
    setup = circuit.origin.setup_for(pairs, options, "evaluate_circuit")
    with held_out_experiment(loaded.model, pairs, setup) as made:
        result = circuit_tests(*made, circuit, setup.seed)
        print_wrapped(repr(result))
        if len(circuit) > READABLE_EDGES:
            print("A circuit of this size is hard to read. `site-interp explain` groups the heads.")
        print(flush=True)
        total = len(circuit.ranking.order)
        sizes = {min(max(1, round(len(circuit) * 2**power)), total) for power in range(-3, 4)}
        result = with_node_worth(*made, result)
        return result, curve_at(*made, circuit.ranking, sorted(sizes), setup.seed)
