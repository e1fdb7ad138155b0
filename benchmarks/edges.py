"""The time and peak memory of scoring all edges, against scoring heads and MLPs, on IOI.

    python -m benchmarks.edges
    python -m benchmarks.edges --commands

Both take the integrated gradient at five points, by turns. With `--commands`, it is `site-interp
circuit` against `site-interp attribute`, each in a process of its own.
"""

import os
import subprocess
import sys
import tempfile
from functools import partial

import tyro

import site_interp as si
from benchmarks.memory import watching
from benchmarks.speed import row
from benchmarks.stages import timed
from site_interp.models.architecture import input_device


def scoring(name, pairs, rounds):
    model = si.load_model(name)
    ioi = si.CIRCUITS["ioi"].pairs(pairs)
    options = {"points": 5, "check": False, "progress": False}
    jobs = {
        "edges": partial(si.attribute_edges, model, **options),
        "heads and MLPs": partial(si.attribute, model, candidates=0, **options),
    }
    for job in jobs.values():
        job(ioi[:2])
    for _ in range(rounds):
        for label, job in jobs.items():
            with watching(input_device(model)) as seen:
                seconds, _ = timed(partial(job, ioi))
            row(label, f"{seconds:.1f} s", f"{max(seen) / 1e9:.2f} GB")


def command(name, model):
    with tempfile.TemporaryDirectory() as out:
        words = [sys.executable, "-m", "site_interp", name, "ioi", "--model", model, "--out", out]
        process = subprocess.Popen(words, stdout=subprocess.DEVNULL)
        seconds, (_, status, usage) = timed(partial(os.wait4, process.pid, 0))
    if status:
        raise SystemExit(f"{name} failed.")
    row(name, f"{seconds:.0f} s", f"{usage.ru_maxrss * 1024 / 1e9:.2f} GB")


def main(
    model: str = "openai-community/gpt2", pairs: int = 96, rounds: int = 2, commands: bool = False
):
    print("| Job | Time | Peak |\n| --- | --: | --: |")
    if commands:
        command("attribute", model)
        command("circuit", model)
    else:
        scoring(model, pairs, rounds)


if __name__ == "__main__":
    tyro.cli(main)
