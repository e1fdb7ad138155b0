"""The commands that run every analysis and end in a report."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import site_interp as si
from site_interp.cli.leftovers import earlier_files, replace_earlier_files
from site_interp.cli.options import CompareOptions, HeadOptions
from site_interp.data.task import Task
from site_interp.files import to_path
from site_interp.settings.recipe import Recipe

if TYPE_CHECKING:
    import pandas as pd

    from site_interp.runs.run import Run
    from site_interp.viz import Section


@dataclass(frozen=True, kw_only=True)
class Study(CompareOptions, HeadOptions):
    """Run the paper's analyses, and write their figures, tables and one HTML report."""

    tasks: tuple[str, ...] = ("paper",)
    order: Literal["kind", "cluster"] = "kind"
    """Of the tasks in the transfer heatmap."""
    ablations: bool = False
    """Also refit with other shots, prompts and templates: some fifteen more fits a task."""
    head_roles: bool = False
    """Also find each task's short list of heads, and test it: some fifteen more fits a task."""

    def execute(self) -> int:
        import pandas as pd

        tasks, studies, viz = self.load_tasks(), si.studies, si.viz
        # The other models go first, so that a wrong name does not wait for the whole study.
        others = [
            studies.across_models(map(self.open_run, [m]), tasks, self.methods())
            for m in self.models()[1:]
        ]
        run = self.open_run()
        studies.prepare(run, tasks)
        hard = studies.hard_injection(run, tasks)
        main = pd.concat(
            [studies.main_results(run, tasks, self.methods()), *(scores for scores, _ in others)]
        )
        similarity = studies.task_similarity(run, tasks)
        sections = [
            viz.main_results(main.reset_index(drop=True)),
            viz.cross_task(similarity.drop(columns="similarity"), order=self.order),
            viz.task_similarity(similarity, studies.predicts_transfer(similarity)),
            viz.alpha_distribution(studies.alpha_distribution(run, tasks)),
            viz.hard_injection(hard),
            viz.task_agnostic(studies.task_agnostic(run, tasks), studies.shared_alpha(run, tasks)),
            viz.training_dynamics(studies.training_dynamics(run, tasks)),
        ]
        if self.ablations:
            sections.append(viz.ablations(studies.ablations(run, tasks)))
        if self.head_roles:
            sections += self._head_roles(run, tasks)
        settings, failures = self._settings(run), dict(run.failures)
        for model, (_, failed) in zip(self.models()[1:], others, strict=True):
            failures |= {f"{name} on {model}": message for name, message in failed.items()}
        report, title = self.out / "report.html", f"SITE on {self.model}"
        viz.write_report(
            sections, report, title=title, settings=settings, tasks=tasks, failures=failures
        )
        print(f"{_accuracies(hard)}\nRecipe: {settings['Recipe']}\n")
        status = self.publish(sections, failures)
        print(f"Open {report}")
        return status

    def _check_out(self) -> None:
        super()._check_out()
        earlier_files(to_path(self.out))

    def _save(self, sections: Iterable["Section"]) -> list[Path]:
        written = super()._save(sections)
        replace_earlier_files(to_path(self.out), written)
        return written

    def _head_roles(self, run: "Run", tasks: list[Task]) -> list["Section"]:
        studies, viz, asked = si.studies, si.viz, (run, tasks, self.search)
        times = studies.stability(*asked, seeds=self.seeds)
        overlap = studies.seed_overlap(*asked, seeds=self.seeds)
        sections = [
            viz.sparse_heads(studies.sparse_heads(*asked), studies.sparse_path(*asked)),
            viz.faithfulness(
                studies.faithfulness(*asked, fv="fv" in self.method), studies.necessity(*asked)
            ),
            viz.content_controls(
                studies.content_controls(run, tasks), studies.head_content(*asked)
            ),
            viz.stability(times, overlap, studies.null_alphas(run, tasks)),
        ]
        if len(tasks) > 1:
            pair = studies.compare_tasks(run, tasks[0], tasks[1], self.search, seeds=self.seeds)
            sections.append(viz.compare_tasks(pair, studies.task_overlap(*asked, seeds=self.seeds)))
        return sections

    def _settings(self, run: "Run") -> dict[str, object]:
        recipe = ", ".join(
            f"{name}={value}" for name, value in vars(self.recipe).items() if value is not None
        )
        whose = "the paper's" if self.recipe == Recipe() else "not the paper's"
        return {
            "Model": f"{run.model_name} ({self.dtype}{', NF4' if self.quantization else ''})",
            "Recipe": f"{recipe} ({whose})",
            **({"Head search": self.search} if self.head_roles else {}),
            "Task-agnostic steps": self.shared_steps,
            "Template": repr(run.template.pair) + ", as chat" * self.chat,
            **({"Instruction": run.template.instruction} if self.instruction else {}),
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
