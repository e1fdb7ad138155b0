"""What an injection remembers of how it was made."""

from typing import Any

from transformer_lens.model_bridge import TransformerBridge

from site_interp.data.task import Task
from site_interp.data.templates import Template
from site_interp.edits.identity import ModelIdentity


def record(
    model: TransformerBridge, task: Task, template: Template, seed: int, settings: dict[str, Any]
) -> dict[str, Any]:
    """As arguments of `Injection`."""
    recipe = {"task": task.name, "data": task.fingerprint, "seed": int(seed), **settings}
    return {"template": template, "identity": ModelIdentity.of(model), "recipe": recipe}
