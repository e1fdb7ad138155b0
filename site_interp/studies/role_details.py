"""What do needed and spared heads do, and which keep their role from task to task?"""

from collections.abc import Sequence

import pandas as pd

from site_interp.data.heads import head_name
from site_interp.data.parts import ZERO_SHOT_PARTS
from site_interp.data.task import Task, by_name
from site_interp.runs.run import Run
from site_interp.runs.store import Probe
from site_interp.settings import HeadSearch
from site_interp.studies.analysis import Analysis, successes, together
from site_interp.studies.controls import head_content
from site_interp.studies.rankings import necessity
from site_interp.studies.roles import SPARED, fitted_roles, head_roles, needed_heads
from site_interp.studies.short_lists import DEFAULT
from site_interp.viz.analyses.role_details import draw_role_details

_ATTENTION_ITEMS = 20


def spared_attention(run: Run, tasks: Sequence[Task], search: HeadSearch = DEFAULT) -> pd.DataFrame:
    """Measure where each spared head attends from the last token of zero-shot prompts.

    The result has a row for each `task` and each of its spared heads, with the head's `name`,
    `layer` and `head`. The columns `first token`, `input` and `last token` hold the shares of the
    attention that those parts of the prompt get, and `template` holds the rest. The shares are
    means over up to 20 validation prompts, with the needed heads injected. `attends_to` names the
    part that gets over half of the attention, and is empty if no part does.
    """
    named = by_name(tasks)
    found = successes(fitted_roles(run, tasks, search))
    probes = {
        name: Probe(
            named[name], [roles.needed], split="valid", limit=_ATTENTION_ITEMS, of="attention"
        )
        for name, roles in found.items()
    }
    rows = []
    for name, shares in successes(together(run.measure, probes)).items():
        for layer, head in (found[name].codes == SPARED).nonzero().tolist():
            own = shares[0, layer, head]
            part = list(ZERO_SHOT_PARTS)[own.argmax()] if own.max() > 0.5 else ""
            rows.append((name, head_name(layer, head), layer, head, part, *own.tolist()))
    columns = ["task", "name", "layer", "head", "attends_to", *ZERO_SHOT_PARTS]
    return pd.DataFrame(rows, columns=columns)


def _ask(run: Run, tasks: Sequence[Task], search: HeadSearch = DEFAULT) -> tuple[pd.DataFrame, ...]:
    needed = needed_heads(run, tasks, search)
    return (
        head_roles(run, tasks, search),
        head_content(run, tasks, heads=needed),
        spared_attention(run, tasks, search),
        necessity(run, tasks, heads=needed),
    )


DETAILS = Analysis("role_details", _ask, draw=draw_role_details, group="head_roles", place=8.5)
