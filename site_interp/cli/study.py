"""The commands that run every analysis and end in a report."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import site_interp as si
from site_interp.cli.options import CompareOptions
from site_interp.data.recipe import Recipe

if TYPE_CHECKING:
    import pandas as pd

    from site_interp.studies.run import Run


@dataclass(frozen=True, kw_only=True)
class Study(CompareOptions):
    """Run the paper's analyses, and write their figures, tables and one HTML report."""

    order: Literal["kind", "cluster"] = "kind"
    """Of the tasks in the transfer heatmap."""
    ablations: bool = False
    """Also refit with other shots, prompts and templates: some fifteen more fits a task."""

    def execute(self) -> int:
        tasks, studies, viz = self.load_tasks(), si.studies, si.viz
        for model in self.compare:  # first, so that a wrong name does not wait for the whole study
            studies.across_models(map(self.open_run, [model]), tasks)
        run = self.open_run()
        studies.prepare(run, tasks)
        hard = studies.hard_injection(run, tasks)
        sections = [
            viz.cross_task(studies.cross_task(run, tasks), order=self.order),
            viz.alpha_distribution(studies.alpha_distribution(run, tasks)),
            viz.hard_injection(hard),
            viz.task_agnostic(studies.task_agnostic(run, tasks), studies.shared_alpha(run, tasks)),
            viz.training_dynamics(studies.training_dynamics(run, tasks)),
        ]
        if self.ablations:
            sections.append(viz.ablations(studies.ablations(run, tasks)))
        settings, failures = self._settings(run), run.failures
        del run  # its model makes room for those to compare
        main, more = studies.across_models(map(self.open_run, self.models()), tasks)
        sections.insert(0, viz.main_results(main))
        failures |= more
        report, title = self.out / "report.html", f"SITE on {self.model}"
        viz.write_report(
            sections, report, title=title, settings=settings, tasks=tasks, failures=failures
        )
        print(f"{_accuracies(hard)}\nRecipe: {settings['Recipe']}\n")
        status = self.publish(sections, failures)
        print(f"Open {report}")
        return status

    def _settings(self, run: "Run") -> dict[str, object]:
        recipe = ", ".join(f"{name}={value}" for name, value in vars(self.recipe).items())
        whose = "the paper's" if self.recipe == Recipe() else "not the paper's"
        return {
            "Model": f"{run.model_name} ({self.dtype})",
            "Recipe": f"{recipe} ({whose})",
            "Task-agnostic steps": self.shared_steps,
            "Template": repr(run.template.pair),
            "Seed": self.seed,
            "Test items a task": "all" if self.limit is None else f"up to {self.limit}",
            "site-interp": si.__version__,
        }


@dataclass(frozen=True, kw_only=True)
class Demo(Study):
    """Study the built-in tasks on a small model, with a lighter recipe than the paper's."""

    tasks: tuple[str, ...] = ("builtin",)
    run: Path = Path("site-interp-demo/run")
    out: Path = Path("site-interp-demo")
    demo_sets: int | None = 5
    shared_steps: int = 50
    recipe: Recipe = dataclasses.field(
        default_factory=lambda: Recipe(
            n_prompts=10, steps=100, batch_size=4, lr=0.3, checkpoint_every=25
        )
    )

    def execute(self) -> int:
        print("The demo defaults to a lighter recipe than the paper's, to end within minutes.\n")
        return super().execute()


def _accuracies(scores: "pd.DataFrame") -> str:
    rows = scores[scores["level"] != "kind"].replace({"task": {"": "(mean)"}})
    text = rows["accuracy"].map("{:.0%}".format) + rows["exact_accuracy"].map(" ({:.0%})".format)
    cells = rows.assign(text=text.where(rows["n"] > 0, "failed"))
    table = cells.pivot(index="task", columns="method", values="text")
    table = table.loc[rows["task"].unique(), rows["method"].unique()]
    body = table.rename_axis(index=None, columns=None).to_string(col_space=12)
    return f"Accuracy (and exact accuracy)\n{body}"
