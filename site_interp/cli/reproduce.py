"""The command that reproduces the paper's main table and its transfer matrix."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import site_interp as si
from site_interp.cli.study import Study
from site_interp.data.task import Task

if TYPE_CHECKING:
    from site_interp.runs.run import Run
    from site_interp.studies import Analysis


@dataclass(frozen=True, kw_only=True)
class Reproduce(Study):
    """Make the paper's main table and 57×57 matrix, and print our figures beside the paper's."""

    model: str = "meta-llama/Llama-3.1-8B"
    """A Hugging Face name or a folder."""
    limit: int | None = None
    """Test items a task; None for all, as in the paper."""
    method: tuple[str, ...] = ("fv", "mtv")
    """Methods to set beside SITE. Give site to leave them out."""
    out: Path = Path("reproduction")
    """Where figures and tables go."""

    def _built_in_analyses(self) -> list["Analysis"]:
        from site_interp.studies.comparisons import MAIN
        from site_interp.studies.reported import BESIDE_PAPER
        from site_interp.studies.transfer import TRANSFER

        asked_for = [analysis for analysis in super()._built_in_analyses() if analysis.group]
        return [BESIDE_PAPER, MAIN, TRANSFER, *asked_for]

    def _summary(self, run: "Run", tasks: list[Task], methods: list[Any]) -> str:
        import pandas as pd

        section = si.viz.beside_paper(*si.studies.beside_paper(run, tasks, methods))
        texts = []
        for table in section.tables.values():
            rows = [[cell.text for cell in row] for block in table.blocks for row in block]
            body = pd.DataFrame(rows, columns=table.header).to_string(index=False)
            texts.append(f"{table.caption}\n{body}\n")
        return "\n".join(texts)
