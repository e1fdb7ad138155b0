"""Which examples a seed picks.

Every draw has a stream of its own, named by the seed, its purpose and its number. So a fit does not
depend on what it is batched with, global random state is never touched, and draws nest: the prompts
for M=5 are the first of those for M=50, and a 10-shot prompt starts like its 100-shot sibling.
Only `Random.random` is used, the one method that Python keeps the same across versions.
"""

import random
from collections.abc import Iterator

from site_interp.data.task import Example, Task
from site_interp.errors import TaskError


def _stream(seed: int, purpose: str) -> random.Random:
    return random.Random(f"{int(seed)}/{purpose}")


def without_replacement(size: int, count: int, seed: int, purpose: str) -> list[int]:
    """The first `count` entries of a permutation of `range(size)`."""
    stream = _stream(seed, purpose)
    moved = dict[int, int]()
    drawn = []
    for i in range(count):
        j = i + int(stream.random() * (size - i))
        drawn.append(moved.get(j, j))
        moved[j] = moved.get(i, i)
    return drawn


def embedding_examples(task: Task, n_prompts: int, n_shots: int, seed: int) -> list[list[Example]]:
    """For each prompt, its demonstrations and then its query."""
    need = f"a {n_shots}-shot prompt and its query need {n_shots + 1}"
    return [_draw(task, n_shots + 1, seed, f"embedding/{m}", need) for m in range(n_prompts)]


def demonstrations(task: Task, n_shots: int, seed: int, number: int) -> list[Example]:
    """Demonstration set `number` of the few-shot baseline."""
    if not n_shots:
        return []
    return training_sample(task, n_shots, seed, f"baseline/{number}")


def training_sample(task: Task, n_shots: int, seed: int, purpose: str) -> list[Example]:
    return _draw(task, n_shots, seed, purpose, f"{n_shots} shots need {n_shots}")


def uniforms(count: int, seed: int, purpose: str) -> list[float]:
    stream = _stream(seed, purpose)
    return [stream.random() for _ in range(count)]


def training_draws(sizes: list[int], seed: int) -> Iterator[tuple[int, int]]:
    """Endless (task, example) indices with replacement: a task uniformly, then an example of it."""
    tasks = _stream(seed, "tasks")
    examples = _stream(seed, "training")
    while True:
        task = int(tasks.random() * len(sizes))
        yield task, int(examples.random() * sizes[task])


def _draw(task: Task, count: int, seed: int, purpose: str, need: str) -> list[Example]:
    if count > len(task.train):
        raise TaskError(
            f"{task.name} has {len(task.train)} training examples, but {need}. "
            "Add examples or lower n_shots."
        )
    return [task.train[i] for i in without_replacement(len(task.train), count, seed, purpose)]
