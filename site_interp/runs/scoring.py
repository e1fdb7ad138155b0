"""A run's evaluations and measures: read from its folder, and computed where they are missing."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from site_interp.data.scoring import Scorer
from site_interp.edits.injection import Injection, check_models
from site_interp.edits.tensor_file import read_tensors, write_tensors
from site_interp.engine.evaluation import verdicts
from site_interp.engine.probing import first_token_gradients, first_token_table
from site_interp.engine.questions import Questions
from site_interp.errors import NonFiniteError
from site_interp.runs.keys import evaluation_key, measure_key
from site_interp.runs.requests import Failed, Probe, Trial
from site_interp.runs.store import Store, grouped

_MEASURE_VERSION = 1
_MEASURES = {"loss": first_token_table, "gradient": first_token_gradients}


def score(
    store: Store, trials: Sequence[Trial], question_sets: Sequence[Questions]
) -> pd.DataFrame:
    keys = [
        None if isinstance(t.injection, Failed) else evaluation_key(store, e, t.injection, t.exact)
        for t, e in zip(trials, question_sets, strict=True)
    ]
    jobs = {key: trial for key, trial in zip(keys, trials, strict=True) if key}
    questions_of = dict(zip(keys, question_sets, strict=True))

    def setting(key: str) -> tuple[str, str]:
        method = getattr(jobs[key].injection, "method", "site")
        return evaluation_key(store, questions_of[key], None, True), method

    def compute(group: list[str]) -> None:
        with store.recording(*group):
            model, questions = store.source.bridge, questions_of[group[0]]
            injections: list[Any] = [jobs[key].injection for key in group]
            check_models(injections, model)
            settled = [
                Scorer.both_are_settled if jobs[key].exact else Scorer.correct_is_settled
                for key in group
            ]
            try:
                found = verdicts(model, questions, injections, store.token_budget, settled)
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
                store.folder.write("evaluations", key, {"task": questions.task.name, **result})

    tasks = {key: trial.task for key, trial in jobs.items()}
    store.complete("evaluations", tasks, lambda keys: grouped(keys, setting), compute)
    return pd.DataFrame([_row(store, t, key) for t, key in zip(trials, keys, strict=True)])


def measure(
    store: Store, probes: Sequence[Probe], question_sets: Sequence[Questions]
) -> list[Tensor | Failed]:
    pairs = list(zip(probes, question_sets, strict=True))
    keys = [measure_key(store, probe.of, questions, probe.injections) for probe, questions in pairs]
    jobs = dict(zip(keys, pairs, strict=True))

    def compute(group: list[str]) -> None:
        (key,) = group
        with store.recording(key):
            model, (probe, questions) = store.source.bridge, jobs[key]
            injections: Sequence[Injection | None] = probe.injections
            check_models(injections, model)
            values = _MEASURES[probe.of](model, questions, injections, store.token_budget)
            path, about = store.folder.path("measures", key), {"task": questions.task.name}
            write_tensors(path, "measure", _MEASURE_VERSION, {"values": values}, about)

    def read(key: str) -> Tensor | Failed:
        path = store.folder.path("measures", key)
        failed = store.failed(key, jobs[key][0].task)
        return failed or read_tensors(path, "measure", _MEASURE_VERSION)[0]["values"]

    tasks = {key: probe.task for key, (probe, _) in jobs.items()}
    store.complete("measures", tasks, lambda keys: [[key] for key in keys], compute)
    return list(map(read, keys))


def _row(store: Store, trial: Trial, key: str | None) -> dict[str, Any]:
    failed = trial.injection if key is None else store.failed(key, trial.task)
    stored = store.folder.read("evaluations", key) if key and not failed else None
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
