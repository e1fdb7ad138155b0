"""What an edit remembers of how it was made."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from site_interp.data.labels import Labels, labels_of, to_labels
from site_interp.data.task import Task
from site_interp.data.templates import Template
from site_interp.edits.identity import ModelIdentity


@dataclass(frozen=True, eq=False)
class Record:
    template: Template | None = None
    """None where nobody has said which prompts it is for."""
    identity: ModelIdentity | None = None
    recipe: dict[str, Any] = field(default_factory=dict)
    history: pd.DataFrame | None = None
    labels: Labels = ()

    def to_json(self) -> dict[str, Any]:
        return {
            "model": self.identity and dataclasses.asdict(self.identity),
            "template": self.template and dataclasses.asdict(self.template),
            "recipe": self.recipe,
            "history": None if self.history is None else self.history.to_dict("list"),
            "labels": self.labels,
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Record":
        return cls(
            stored["template"] and Template(**stored["template"]),
            stored["model"] and ModelIdentity.from_json(stored["model"]),
            stored["recipe"],
            None if stored["history"] is None else pd.DataFrame(stored["history"]),
            to_labels(stored["labels"]) if stored.get("labels") else (),
        )


def fit_record(
    model: Any, task: Task, template: Template, seed: int, settings: Mapping[str, Any]
) -> dict[str, Any]:
    """The record of a fit, as arguments of `Edit.with_record`."""
    recipe = {"task": task.name, "data": task.fingerprint, "seed": int(seed), **settings}
    recipe = {k: list(v) if isinstance(v, tuple) else v for k, v in recipe.items()}  # as in a file
    return {
        "template": template,
        "identity": ModelIdentity.of(model),
        "recipe": recipe,
        "labels": labels_of(task),
    }
