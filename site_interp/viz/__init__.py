"""Figures, tables and the report, from the DataFrames of `studies`. No model is needed.

section = viz.cross_task(studies.cross_task(run, tasks))
section.charts["cross_task"].figure.show()
viz.save([section], "figures")
"""

from site_interp.viz.ablation import ablations
from site_interp.viz.alphas import alpha_distribution
from site_interp.viz.attribution import attribution
from site_interp.viz.comparisons import hard_injection, main_results, task_agnostic
from site_interp.viz.dynamics import training_dynamics
from site_interp.viz.export import save
from site_interp.viz.frames import draw, heatmap, table
from site_interp.viz.heads.card import head_card, pair_card
from site_interp.viz.heads.controls import content_controls
from site_interp.viz.heads.faithfulness import faithfulness
from site_interp.viz.heads.pairs import compare_tasks, task_similarity
from site_interp.viz.heads.sparse import sparse_heads
from site_interp.viz.heads.stability import stability
from site_interp.viz.report import write_report
from site_interp.viz.reported import beside_paper
from site_interp.viz.runtime import runtime
from site_interp.viz.section import Chart, Section
from site_interp.viz.sweep import sweep
from site_interp.viz.tables import Table
from site_interp.viz.transfer import cross_task

__all__ = [
    "Chart",
    "Section",
    "Table",
    "ablations",
    "alpha_distribution",
    "attribution",
    "beside_paper",
    "compare_tasks",
    "content_controls",
    "cross_task",
    "draw",
    "faithfulness",
    "hard_injection",
    "head_card",
    "heatmap",
    "main_results",
    "pair_card",
    "runtime",
    "save",
    "sparse_heads",
    "stability",
    "sweep",
    "table",
    "task_agnostic",
    "task_similarity",
    "training_dynamics",
    "write_report",
]
