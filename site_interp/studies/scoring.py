"""A run's evaluations and measures: read from its folder, and computed where they are missing."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from site_interp.data.scoring import Scorer
from site_interp.engine.evaluation import verdicts
from site_interp.engine.exam import Exam
from site_interp.engine.probing import first_token_gradients, first_token_table
from site_interp.errors import NonFiniteError
from site_interp.interventions.injection import Injection, check_models
from site_interp.interventions.tensor_file import read_tensors, write_tensors
from site_interp.studies.keys import evaluation_key, measure_key
from site_interp.studies.ledger import Ledger, grouped
from site_interp.studies.requests import Failed, Probe, Trial

_MEASURE_VERSION = 1
_MEASURES = {"loss": first_token_table, "gradient": first_token_gradients}


def score(ledger: Ledger, trials: Sequence[Trial], exams: Sequence[Exam]) -> pd.DataFrame:
    keys = [
        None if isinstance(t.injection, Failed) else evaluation_key(ledger, e, t.injection, t.exact)
        for t, e in zip(trials, exams, strict=True)
    ]
    jobs = {key: trial for key, trial in zip(keys, trials, strict=True) if key}
    exam_of = dict(zip(keys, exams, strict=True))

    def setting(key: str) -> tuple[str, str]:
        method = getattr(jobs[key].injection, "method", "site")
        return evaluation_key(ledger, exam_of[key], None, True), method

    def compute(group: list[str]) -> None:
        with ledger.recording(*group):
            model, exam = ledger.source.bridge, exam_of[group[0]]
            injections: list[Any] = [jobs[key].injection for key in group]
            check_models(injections, model)
            settled = [
                Scorer.both_are_settled if jobs[key].exact else Scorer.correct_is_settled
                for key in group
            ]
            try:
                found = verdicts(model, exam, injections, ledger.token_budget, settled)
            except NonFiniteError:
                if len(group) == 1:
                    raise
                for key in group:  # so that only the trial at fault fails
                    compute([key])
                return
            for key, correct, exact in zip(group, *found, strict=True):
                result = {
                    "correct": _bits(correct),
                    "exact": _bits(exact if jobs[key].exact else ()),
                }
                ledger.folder.write("evaluations", key, {"task": exam.task.name, **result})

    tasks = {key: trial.task for key, trial in jobs.items()}
    ledger.complete("evaluations", tasks, lambda keys: grouped(keys, setting), compute)
    return pd.DataFrame([_row(ledger, t, key) for t, key in zip(trials, keys, strict=True)])


def measure(
    ledger: Ledger, probes: Sequence[Probe], exams: Sequence[Exam]
) -> list[Tensor | Failed]:
    pairs = list(zip(probes, exams, strict=True))
    keys = [measure_key(ledger, probe.of, exam, probe.injections) for probe, exam in pairs]
    jobs = dict(zip(keys, pairs, strict=True))

    def compute(group: list[str]) -> None:
        (key,) = group
        with ledger.recording(key):
            model, (probe, exam) = ledger.source.bridge, jobs[key]
            injections: Sequence[Injection | None] = probe.injections
            check_models(injections, model)
            values = _MEASURES[probe.of](model, exam, injections, ledger.token_budget)
            path, about = ledger.folder.path("measures", key), {"task": exam.task.name}
            write_tensors(path, "measure", _MEASURE_VERSION, {"values": values}, about)

    def read(key: str) -> Tensor | Failed:
        path = ledger.folder.path("measures", key)
        failed = ledger.failed(key, jobs[key][0].task)
        return failed or read_tensors(path, "measure", _MEASURE_VERSION)[0]["values"]

    tasks = {key: probe.task for key, (probe, _) in jobs.items()}
    ledger.complete("measures", tasks, lambda keys: [[key] for key in keys], compute)
    return list(map(read, keys))


def _row(ledger: Ledger, trial: Trial, key: str | None) -> dict[str, Any]:
    failed = trial.injection if key is None else ledger.failed(key, trial.task)
    stored = ledger.folder.read("evaluations", key) if key and not failed else None
    correct, exact = (
        np.array([bit == "1" for bit in stored[name]] if stored else [], dtype=bool)
        for name in ("correct", "exact")
    )
    return {
        "task": trial.task.name,
        "kind": trial.task.kind,
        **trial.labels,
        "n": len(correct),
        "accuracy": correct.mean() if stored else np.nan,
        "exact_accuracy": exact.mean() if len(exact) else np.nan,
        "error": failed.message if isinstance(failed, Failed) else "",
        "correct": correct,
        "exact": exact,
    }


def _bits(verdicts: Iterable[bool]) -> str:
    return "".join("01"[bool(verdict)] for verdict in verdicts)
