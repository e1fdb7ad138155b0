"""Both recipes against prompting on models of several sizes, beside the paper's 8B figures.

One of the models also repeats the content control: α refitted on a zero embedding, and on another
task's. Every result is kept in the run folder, so a run that is stopped goes on where it was.
"""

import dataclasses
import gc
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import plotly.graph_objects as go
import torch
import transformers
from plotly.subplots import make_subplots

import site_interp as si
from site_interp.cli import StudyOptions, run_script

SMOL = "HuggingFaceTB/SmolLM2-"
# What the paper reports for Llama-3.1-8B over its 57 tasks, by its own rule (Tables 1, 3 and 26).
PAPER = {"0-shot": 9.9, "10-shot": 76.7, "paper": 90.0, "paper, hard": 88.9}
PAPER |= {"paper, complement": 3.7}
COLOURS = {"0-shot": "#8C8C8C", "10-shot": "#E69F00", "paper": "#56B4E9", "tuned": "#0072B2"}
DASHES = {"": "solid", "hard": "dash", "complement": "dot"}
TITLES = {"accuracy": "Accuracy (%)", "exact_accuracy": "Exact accuracy (%)"}


@dataclass(frozen=True, kw_only=True)
class Options(StudyOptions):
    tasks: tuple[str, ...] = ("twelve",)
    models: tuple[str, ...] = (
        f"{SMOL}135M",
        f"{SMOL}360M",
        "EleutherAI/pythia-410m",
        f"{SMOL}1.7B",
    )
    control: str = f"{SMOL}1.7B"
    """The model, among those, that repeats the content control."""
    control_steps: int = 100
    """Steps of each of its refits."""
    most_steps: int | None = None
    """Cut both recipes to so many steps, for a trial."""
    add_to: Path | None = None
    """An earlier accuracy_by_size.csv of the same tasks, whose other models stay in the figure."""


def parameters(name: str) -> int:
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(name)
        return transformers.AutoModelForCausalLM.from_config(config).num_parameters()


def earlier(path: Path, tasks: list[si.Task], models: tuple[str, ...]) -> pd.DataFrame:
    """The measured rows of the models that will not be run now."""
    try:
        rows = pd.read_csv(path, dtype={"task": str}).query("source == 'measured'")
        theirs = set(rows.query("level == 'task'")["task"])
    except (OSError, ValueError, NameError) as error:
        raise si.OptionError(f"{path} is no accuracy_by_size.csv: {error}") from error
    if differing := theirs ^ {task.name for task in tasks}:
        raise si.OptionError(f"{path} and this run differ in {', '.join(sorted(differing))}.")
    return rows[~rows["model"].isin(models)]


def main(options: Options) -> int:
    if options.recipe != si.Recipe():
        raise si.OptionError("This compares the two recipes as they are, and takes no other.")
    tasks = options.load_tasks()
    frames = [earlier(options.add_to, tasks, options.models)] if options.add_to else []
    controls = None
    failures: dict[str, str] = {}
    for model in options.models:
        for name in ("tuned", "paper"):
            recipe = si.Recipe.named(name)
            recipe = recipe.with_options({"steps": min(recipe.steps, options.most_steps or 10**9)})
            run = dataclasses.replace(options, recipe=recipe).open_run(model)
            labels = {"soft": name, "hard": f"{name}, hard", "complement": f"{name}, complement"}
            scores = si.studies.hard_injection(run, tasks).replace({"method": labels})
            about = {"parameters": parameters(model), "dtype": run.store.source.dtype}
            frames.append(scores.assign(**about, source="measured"))
            if (model, name) == (options.control, "paper"):
                controls = si.studies.content_controls(
                    run, tasks, steps=options.control_steps, controls=("zero", "other task")
                )
            failures |= {f"{task} on {model}": why for task, why in run.failures.items()}
            del run
            gc.collect()  # a bridge is full of reference cycles
    rows = pd.concat(frames).drop_duplicates(["model", "level", "task", "kind", "method"])
    return options.publish([section(rows, controls)], failures)


def section(rows: pd.DataFrame, controls: pd.DataFrame | None) -> si.viz.Section:
    reported = pd.DataFrame({"method": PAPER.keys(), "accuracy": [v / 100 for v in PAPER.values()]})
    about = {"model": "Llama-3.1-8B", "parameters": 8.03e9, "source": "paper", "tasks": 57}
    data = pd.concat([rows, reported.assign(level="all", **about)], ignore_index=True)
    means = data[data["level"] == "all"].sort_values("parameters", kind="stable")
    caption = (
        f"Means over {means['tasks'].iloc[0]} tasks, with 95% intervals. Paper and tuned are "
        "SITE's recipes. The stars were not measured here: they are the paper's, over its 57 tasks."
    )
    measured = means[means["source"] == "measured"]
    halved = measured[measured["dtype"] != "float32"].drop_duplicates("model")
    dtypes = "".join(f" {row.model} ran in {row.dtype}." for row in halved.itertuples())
    charts = {"accuracy_by_size": si.viz.Chart(figure(means), caption + dtypes, data)}
    tables = {"model_sizes": table(measured, f"Mean accuracy / exact accuracy (%).{dtypes}")}
    if controls is not None:
        found = table(controls[controls["level"] == "all"], "α refitted on other embeddings (%).")
        tables["size_controls"] = dataclasses.replace(found, data=controls)
    return si.viz.Section("By model size", charts, tables, name="model_sizes")


def table(means: pd.DataFrame, caption: str) -> si.viz.Table:
    cells = means.apply(lambda row: " / ".join(f"{100 * row[k]:.1f}" for k in TITLES), axis=1)
    wide = cells.set_axis(pd.MultiIndex.from_frame(means[["method", "model"]])).unstack(sort=False)
    return si.viz.table(wide.rename_axis("Method"), caption)


def figure(means: pd.DataFrame) -> go.Figure:
    """Lines join the models of one family."""
    drawn = make_subplots(1, 2, horizontal_spacing=0.1)
    families = means["model"].str.partition("/")[0]
    for column, (metric, title) in enumerate(TITLES.items(), start=1):
        prefix = metric.removesuffix("accuracy")
        for (family, method), rows in means.groupby([families, "method"], sort=False):
            kind, _, gates = method.partition(", ")
            above, below = (
                100 * (rows[prefix + end] - rows[metric]).abs() for end in ("high", "low")
            )
            drawn.add_scatter(
                x=rows["parameters"],
                y=100 * rows[metric],
                error_y={"array": above, "arrayminus": below, "thickness": 1, "width": 2},
                name=method,
                legendgroup=method,
                showlegend=column == 1 and family == families.iloc[0],
                mode="lines+markers",
                line={"color": COLOURS.get(kind, "#E69F00"), "dash": DASHES[gates], "width": 1.5},
                marker_symbol=("star" if rows["source"].iloc[0] == "paper" else "circle")
                + "-open" * bool(gates),
                marker_size=8,
                row=1,
                col=column,
            )
        drawn.update_yaxes(title=title, range=[0, 100], showgrid=True, col=column)
    ticks = means.drop_duplicates("model")
    notes = ticks["source"].map({"paper": "<br>(the paper's,<br>57 tasks)", "measured": ""})
    names = ticks["model"].str.rpartition("/")[2] + notes
    drawn.update_xaxes(type="log", tickvals=ticks["parameters"], ticktext=names, tickangle=-90)
    return drawn.update_layout(
        template="simple_white",
        width=1000,
        height=560,
        font={"family": "Helvetica, Arial, Liberation Sans, sans-serif", "size": 13},
        margin={"l": 70, "r": 20, "t": 20, "b": 55},
    )


if __name__ == "__main__":
    run_script(Options, main, __doc__)
