"""Time the engine against the plain reference in one run, or measure its peak memory.

    python -m tests.benchmark
    python -m tests.benchmark --memory squad_val

The engine does each job in full. The reference handles one prompt at a time, so its time is linear
in the work: it does `--share` of each part of a job, once before the engine and once after, and its
time is scaled up. `--share 1` runs whole fits, which takes over an hour on a CPU.
"""

import math
import platform
import random
import resource
import sys
import time

import torch
import transformers as tf
import tyro

import site_interp as si
from tests.reference import Reference

QUIET = {"progress": False}
ITEMS, ALPHAS = 100, 57
RNG = random.Random(0)


def timed(job):
    start = time.perf_counter()
    result = job()
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter() - start, result


def scaled(job, items, share):
    """The time of `job` on all the items, from its time on a random share of them."""
    some = RNG.sample(items, math.ceil(share * len(items)))
    return timed(lambda: job(some))[0] * len(items) / len(some)


def plain_fit(reference, task, injection, share):
    """The paper's recipe: 50 prompts, 400 steps, and validation at 8 checkpoints."""
    t, alpha = injection.embedding, injection.alpha
    prompts = [RNG.sample(task.train, 11) for _ in range(50)]
    steps = [[(RNG.choice(task.train), t)] for _ in range(400)]
    return (
        scaled(reference.embedding, prompts, share)
        + scaled(reference.train, steps, share)
        + scaled(
            lambda some: reference.validation_loss(some, t, alpha), task.valid[:100] * 8, share
        )
    )


def race(job, theirs, mine):
    """Time the reference before and after the engine, since a machine's speed drifts."""
    before = theirs()
    seconds, result = timed(mine)
    reference = (before + theirs()) / 2
    print(
        f"| `{job}` | {reference:,.0f} | {seconds:.1f} | {reference / seconds:.1f}× |", flush=True
    )
    return result


def speed(name, device, dtype, share):
    model = si.load_model(name, device=device, dtype=dtype)
    module = model.original_model
    plain = tf.AutoModelForCausalLM.from_pretrained(name, dtype=module.dtype).to(module.device)
    reference = Reference(plain, tf.AutoTokenizer.from_pretrained(name))
    twelve = si.load_tasks("twelve")
    task = twelve[0]
    warm = si.fit(model, task, n_prompts=1, steps=2, n_valid=1, **QUIET)
    plain_fit(reference, task, warm, 1e-3)

    print(name, dtype, module.device, platform.machine(), f"{torch.get_num_threads()} threads\n")
    print("| Job | Reference (s) | Engine (s) | Ratio |\n| --- | --: | --: | --: |")
    own = race(
        "fit", lambda: plain_fit(reference, task, warm, share), lambda: si.fit(model, task, **QUIET)
    )
    each = share / 4 if share < 1 else 1  # twelve tasks' samples add up
    fitted = race(
        "fit_many",
        lambda: sum(plain_fit(reference, one, warm, each) for one in twelve),
        lambda: si.fit_many(model, twelve, **QUIET),
    )

    def generate(items):
        for x, _ in items:
            reference.generate(reference.query(x), own.embedding, own.alpha, 20, cache=True)

    def generating():
        return scaled(generate, task.test[:ITEMS], share)

    race("evaluate", generating, lambda: si.evaluate(model, task, own, limit=ITEMS, **QUIET))

    # Real α's, since how soon an answer goes wrong decides the cost: the twelve fits' checkpoints.
    alphas = [i.checkpoints[step] for step in (400, 350, 300, 250, 200) for i in fitted.values()]
    columns = {task.name: own} | {str(i): own.replace(alpha=alphas[i]) for i in range(ALPHAS - 1)}
    race(
        "transfer_matrix",
        lambda: ALPHAS * generating(),
        lambda: si.transfer_matrix(model, [task], columns, limit=ITEMS, **QUIET),
    )


def peak_memory(name, device, dtype, task_name, share):
    model, task = si.load_model(name, device=device, dtype=dtype), si.load_task(task_name)

    def report(job):
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(
            f"{peak / (1e9 if sys.platform == 'darwin' else 1e9 / 1024):.2f} GB after {job}",
            flush=True,
        )

    report("loading")
    recipe = {"n_prompts": math.ceil(50 * share), "steps": math.ceil(400 * share)}
    recipe["n_valid"] = math.ceil(100 * share)
    injection = si.fit(model, task, **recipe, **QUIET)
    report(f"fit with {recipe}")
    for limit in (100, 200):
        si.evaluate(model, task, injection, limit=limit, **QUIET)
        report(f"evaluate on {limit} items")


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M",
    device: str | None = None,
    dtype: str = "float32",
    share: float = 0.04,
    memory: str | None = None,
):
    """Time the engine against the plain reference, or measure its peak memory.

    Args:
        share: How much of each job the reference does; with --memory, how much of the recipe runs.
        memory: Instead of timing, print the process's peak memory on this task.
    """
    if memory:
        peak_memory(model, device, dtype, memory, share)
    else:
        speed(model, device, dtype, share)


if __name__ == "__main__":
    tyro.cli(main)
