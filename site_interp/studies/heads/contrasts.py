"""What a task's heads and embedding are held against."""

import dataclasses
from collections.abc import Sequence

import torch

from site_interp.data.loading import load_tasks
from site_interp.data.sampling import without_replacement
from site_interp.data.task import Example, Task
from site_interp.edits.injection import Alpha, Embedding
from site_interp.methods.request import Failed, Fit
from site_interp.runs.run import Run


def shuffled_labels(task: Task, seed: int) -> Task:
    """The same inputs and answers, paired at random within train and within valid."""

    def shuffled(split: str) -> list[Example]:
        rows = getattr(task, split)
        order = without_replacement(len(rows), len(rows), seed, f"labels/{split}")
        return [Example(row.input, rows[i].output) for row, i in zip(rows, order, strict=True)]

    changes = {"train": shuffled("train"), "valid": shuffled("valid")}
    return dataclasses.replace(task, name=f"{task.name} (shuffled labels)", **changes)  # type: ignore[arg-type]


def same_layers(scores: Alpha, seed: int, draw: int) -> Alpha:
    """The scores, moved at random among the heads of each layer."""
    layers, heads = scores.shape
    order = [without_replacement(heads, heads, seed, f"heads/{draw}/{i}") for i in range(layers)]
    return scores.gather(1, torch.tensor(order))


def other_embeddings(run: Run, tasks: Sequence[Task]) -> dict[str, dict[str, Embedding]]:
    """For each task, the embeddings of the others, starting from the next one in the list.

    Fewer than four tasks are followed by the built-in ones: the mean of one or two other tasks
    would steer towards them.
    """

    def found(some: Sequence[Task]) -> dict[str, Embedding]:
        pairs = zip(some, run.embeddings([Fit(task) for task in some]), strict=True)
        return {
            task.name: embedding for task, embedding in pairs if not isinstance(embedding, Failed)
        }

    embeddings = found(tasks)
    spare = {}
    if 0 < len(embeddings) < 4:
        spare = found([task for task in load_tasks("builtin") if task.name not in embeddings])
    names = list(embeddings)
    return {
        name: {other: embeddings[other] for other in names[i + 1 :] + names[:i]} | spare
        for i, name in enumerate(names)
    }


def neutral_means(run: Run, tasks: Sequence[Task]) -> dict[str, Embedding]:
    """For each task, what heads put out in few-shot prompts that are not its own, on average.

    A task's own mean would not do for an ablation: it is the task's embedding.
    """
    return {
        name: torch.stack([others[other] for other in sorted(others)]).mean(0)
        for name, others in other_embeddings(run, tasks).items()
    }
