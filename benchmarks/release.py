"""Time today's code beside an earlier commit's, on the same work.

    python -m benchmarks.release
    python -m benchmarks.release --jobs attribute fit --rounds 3

Each job runs in a process of its own, by turns under the two versions. A command is timed whole.
The other jobs are timed from when their model has loaded. The figures are medians over the rounds.
"""

import compileall
import io
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path
from typing import Literal

import tyro

ROOT = Path(__file__).parents[1]
COMMANDS = {
    "attribute": "attribute ioi",
    "circuit": "circuit ioi",
    "circuit-452": "circuit ioi --size 452",
    "explain": "explain ioi",
}
NEW = {"explain"}  # which the earlier commit may lack
SMOL = 'model = si.load_model("HuggingFaceTB/SmolLM2-135M"); task = si.load_task("antonym")'
GPT2 = 'model = si.load_model("openai-community/gpt2"); pairs = si.load_pairs("ioi")'
ALPHAS = """
own = si.fit(model, task, n_prompts=4, steps=20, n_valid=4, progress=False)
draws = torch.Generator().manual_seed(0)
alphas = (own.alpha + 0.3 * torch.randn(56, *own.alpha.shape, generator=draws)).clamp(0, 1)
columns = {task.name: own} | {str(i): own.replace(alpha=a) for i, a in enumerate(alphas)}"""
FOUND = '\nfound = si.attribute(model, pairs, method="gradient", candidates=0, progress=False)'
CALLS = {  # each job's set-up, its work, and a number that sums up its `result`
    "fit": (SMOL, "si.fit(model, task, progress=False)", "result.alpha.mean()"),
    "tuned": (SMOL, "si.fit(model, task, recipe='tuned', progress=False)", "result.alpha.mean()"),
    "twelve": (
        SMOL,
        "si.fit_many(model, si.load_tasks('twelve'), progress=False)",
        "sum(own.alpha.mean() for own in result.values()) / 12",
    ),
    "transfer": (
        SMOL + ALPHAS,
        "si.transfer_matrix(model, [task], columns, limit=100, progress=False)",
        "result.to_numpy().mean()",
    ),
    "patch": (
        GPT2,
        "si.attribute(model, pairs[:16], method='patch', progress=False)",
        "result.heads.abs().sum()",
    ),
    "card": (GPT2 + FOUND, "si.pair_card(model, pairs, found, 'L9H9')", "result.score"),
}
SCRIPT = """
import time, torch, site_interp as si
{}
start = time.perf_counter()
result = {}
print(time.perf_counter() - start, format(float({}), ".4f"))
"""
JOBS = (*COMMANDS, *CALLS)


def measured(job, tree):
    """Return the job's seconds, its peak memory in GB, and its result, under this tree's code."""
    if job in COMMANDS:
        arguments = ["-m", "site_interp", *COMMANDS[job].split()]
    else:
        arguments = ["-c", SCRIPT.format(*CALLS[job])]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": str(tree)},
            stdout=output,
            stderr=output,
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        output.seek(0)
        text = output.read()
    if status:
        raise SystemExit(f"{job} failed in {tree}:\n{text}")
    result = ""
    if job in CALLS:
        seconds, result = text.split()[-2:]
    return float(seconds), usage.ru_maxrss * 1024 / 1e9, result


def medians(runs):
    seconds, peaks, results = zip(*runs, strict=True)
    return statistics.median(seconds), statistics.median(peaks), results[0]


def main(commit: str = "3cd1583", jobs: tuple[Literal[JOBS], ...] = JOBS, rounds: int = 1):
    archive = subprocess.check_output(["git", "archive", commit, "site_interp"], cwd=ROOT)
    print(f"| Job | {commit} | Today | Ratio | Results |\n| --- | --: | --: | --: | --- |")
    with tempfile.TemporaryDirectory() as earlier:
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(earlier, filter="data")
        for tree in (earlier, ROOT):  # as an installed package is
            compileall.compile_dir(Path(tree, "site_interp"), quiet=1)
        for job in jobs:
            trees = [ROOT] if job in NEW else [earlier, ROOT]
            runs = [[measured(job, tree) for tree in trees] for _ in range(rounds)]
            found = [medians(own) for own in zip(*runs, strict=True)]
            cells = [f"{seconds:.1f} s, {peak:.2f} GB" for seconds, peak, _ in found]
            if job in NEW:
                cells = ["", *cells, "", ""]
            else:
                cells += [f"{found[0][0] / found[1][0]:.2f}×", " ".join(x[2] for x in found)]
            print(f"| {job} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
