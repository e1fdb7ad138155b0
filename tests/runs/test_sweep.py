"""A sweep gives the same results here, in shards, and on a Ray cluster that loses processes."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import psutil
import pytest

import site_interp as si
from site_interp.cli import main
from site_interp.methods.fitting import beside_site
from site_interp.runs import fits as fitting
from site_interp.runs import model_source
from site_interp.runs import sweep as steps
from site_interp.runs.actors import Dispatcher, Worker
from site_interp.runs.cluster import Cluster, private_environment, sized
from site_interp.runs.sweep import grid
from site_interp.studies import sweeps
from site_interp.studies.comparisons import main_trials
from tests import tiny
from tests.released import cheap_methods

TASKS = ["demo-plural", "demo-past"]
OPTIONS = {"recipe": si.Recipe(**tiny.QUICK), "limit": 3, "progress": False, "device": "cpu"}
AXES = {"templates": [1, 2], "seeds": [0, 1]}
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return [str(tiny.save_model(tmp_path_factory.mktemp(n), n)) for n in ("llama", "gpt2")]


@pytest.fixture(scope="module")
def whole(models, tmp_path_factory):
    """The folder and the scores of a sweep in one process."""
    folder = tmp_path_factory.mktemp("whole")
    scores, failures = si.studies.sweep(folder, models, si.load_tasks(TASKS), **AXES, **OPTIONS)
    assert not failures
    return folder, scores


def command(models, folder, *more):
    recipe = [f"--{name.replace('_', '-')}={value}" for name, value in tiny.QUICK.items()]
    axes = ["--models", *models, "--tasks", *TASKS, "--templates", "1", "2", "--seeds", "0", "1"]
    places = [f"--run={folder}/run", f"--out={folder}/out", "--device=cpu"]
    return ["sweep", *axes, *recipe, *places, "--limit=3", "--formats=html", *more]


def results(folder):
    """Each result's file, with what would change if it were written again."""
    files = [
        p for kind in ("embeddings", "fits", "evaluations") for p in folder.glob(f"{kind}/[!.]*")
    ]
    return {p.relative_to(folder): (p.stat().st_ino, p.stat().st_mtime_ns) for p in files}


def assert_same(folder, whole):
    assert len(results(folder / "run")) == len(results(whole[0]))
    for path in whole[0].glob("fits/*"):
        theirs = si.Injection.load(folder / "run/fits" / path.name)
        tiny.close(theirs.alpha, si.Injection.load(path).alpha, 1e-3)
    table = pd.read_csv(folder / "out/sweep.csv")
    assert table["accuracy"].tolist() == pytest.approx(whole[1]["accuracy"].tolist())


def test_each_cell_is_the_run_of_its_own_settings(whole, models, tmp_path):
    folder, scores = whole
    assert len(scores[scores["level"] == "task"]) == 2 * 2 * 2 * 2 * 3
    tasks, settings = si.load_tasks(TASKS), {"seed": 1, "template": 2, **OPTIONS}
    alone, swept = (si.Run(own, models[1], **settings) for own in (tmp_path, folder))
    before = results(folder)
    tiny.close(*(run.injections(tasks)["demo-past"].alpha for run in (alone, swept)), 1e-3)
    cell = scores[
        (scores["model"] == models[1]) & (scores["template"] == "2") & (scores["seed"] == 1)
    ]
    cell = cell.drop(columns=["template", "seed"]).reset_index(drop=True)
    pd.testing.assert_frame_equal(cell, si.studies.main_results(alone, tasks))
    assert results(folder) == before


def test_the_table_averages_over_seeds(whole):
    scores = whole[1].assign(accuracy=lambda own: 0.2 + 0.4 * own["seed"])
    assert "| 2 | 2 | 2 | 40.0 / 0.0<br><sub>" in si.viz.sweep(scores).tables["sweep"].to_markdown()
    means = si.viz.sweep(scores).charts["sweep_means"].data
    assert means[["low", "high"]].round(3).drop_duplicates().to_numpy().tolist() == [[0.2, 0.6]]


def test_shards_split_the_work_and_load_only_their_models(whole, models, tmp_path, monkeypatch):
    loads, load = [], model_source.load_model
    monkeypatch.setattr(model_source, "load_model", lambda n, **k: loads.append(n) or load(n, **k))
    for shard, fits in (("1/3", 5), ("3/3", 10), ("2/3", 16)):
        assert main(command(models, tmp_path, "--shard", shard)) == 0
        assert len(list(tmp_path.glob("run/fits/*"))) == fits
    before = results(tmp_path / "run")
    assert main(command(models, tmp_path)) == 0
    assert loads == [*models, *models] and results(tmp_path / "run") == before
    assert_same(tmp_path, whole)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--shard=4/3"], "no shard 4 of 3"),
        (["--shard=1"], "takes I/N"),
        (["--shard=0/0"], "number of shards"),
        (["--seeds", "1", "1"], "each once"),
        (["--workers=2"], "--ray"),
        (["--ray=local", "--gpus-per-worker=1.5"], "whole number"),
    ],
)
def test_bad_options_are_refused(models, tmp_path, args, cause, capsys):
    assert main(command(models, tmp_path, *args)) == 1
    assert cause in capsys.readouterr().err


def test_a_bad_model_or_task_does_not_stop_the_others(models, task, tmp_path):
    long = si.Task("long", train=[("a " * 600, "b")] * 5, valid=[("a", "b")], test=[("a", "b")])
    scores, failures = si.studies.sweep(tmp_path, [tmp_path, models[0]], [long, task], **OPTIONS)
    assert list(failures) == [str(tmp_path), f"long on {models[0]}, template 1, seed 0"]
    assert scores[scores["task"] == task.name]["n"].tolist() == [3, 3, 3]


@pytest.mark.parametrize("ray", [None, "inline"])
def test_a_task_that_runs_out_of_memory_fails_alone(ray, models, tasks, tmp_path, monkeypatch):
    def run_fits(model, specs, checked):
        if any(spec.task.name == "demo-past" for spec in specs):
            raise si.OutOfMemoryError("too long")
        return real(model, specs, checked)

    real, inline = fitting.run_fits, Cluster(InlineRay(lambda reply, call: reply), 1, 1, 0)
    monkeypatch.setattr(sweeps, "connected", lambda *args: nullcontext(inline))
    monkeypatch.setattr(fitting, "run_fits", run_fits)
    scores, failures = si.studies.sweep(tmp_path, models[:1], tasks, ray=ray, **OPTIONS)
    assert failures == {f"demo-past on {models[0]}, template 1, seed 0": "too long"}
    assert set(scores["task"]) == {"demo-plural", "demo-third", ""}
    monkeypatch.setattr(fitting, "run_fits", real)
    assert not si.studies.sweep(tmp_path, models[:1], tasks, ray=ray, **OPTIONS)[1]


def test_a_worker_is_sent_what_is_stored_and_returns_only_what_is_new(models, task, tmp_path):
    run, worker = si.Run(tmp_path, models[0], **OPTIONS), Worker(models[0], OPTIONS)
    assert run.store.source.admits(*worker.load().value)
    made, methods = [], cheap_methods()
    cells = grid(models[:1], [task], [si.Template()], [0])
    unit = steps.Unit(
        cells, beside_site(methods), lambda run, task: main_trials(run, [task], methods)
    )
    for step in unit.steps:
        while work := step.pending(run):
            files = worker.compute(work).value
            run.store.receive(files)
            made.append([kind for kind, _ in files])
    assert not run.store.source.loaded
    assert made == [
        ["embeddings"],
        ["fits"],
        ["fits"],
        ["fits"],
        ["evaluations"] * 4,
        ["evaluations"],
    ]


@pytest.mark.parametrize(
    ("nodes", "asked", "expected"),
    [
        ([{"CPU": 64, "GPU": 8}] * 2, {}, (16, 8, 1)),
        ([{"CPU": 64, "GPU": 8}, {"CPU": 4}], {"gpus_per_worker": 3}, (2, 32, 3)),
        ([{"CPU": 4, "GPU": 1}], {"gpus_per_worker": 0.5}, (2, 2, 0.5)),
        ([{}, {"CPU": 8}, {"CPU": 8}], {}, (2, 8, 0)),
        ([{"CPU": 2}, {"CPU": 64}, {"CPU": 48}], {}, (2, 48, 0)),
        ([{"CPU": 8}], {"workers": 4}, (4, 2, 0)),
        ([{"CPU": 8}], {"cpus_per_worker": 2}, (4, 2, 0)),
    ],
)
def test_workers_fill_the_cluster(nodes, asked, expected):
    assert sized(nodes, si.Workers(**asked), None) == expected
    with pytest.raises(si.ClusterError, match="No node"):
        sized(nodes, si.Workers(gpus_per_worker=9), None)


def wait_until(condition, driver=None):
    deadline = time.monotonic() + 240
    while not (found := condition()):
        assert time.monotonic() < deadline and (driver is None or driver.poll() is None)
        time.sleep(0.02)
    return found


def family(process):
    return [process, *process.children(recursive=True)] if process.is_running() else []


def end(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.fixture
def cluster(tmp_path):
    """Two nodes on loopback, each with one CPU and one notional GPU."""
    environment = os.environ | private_environment(str(tmp_path))
    environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"  # or no second node may join
    environment["RAY_worker_niceness"] = "0"  # or other tests starve the workers
    with socket.socket() as probe:
        probe.bind(("127.0.0.2", 0))
        port = probe.getsockname()[1]
    start = [Path(sys.executable).with_name("ray"), "start", "--block", "--disable-usage-stats"]
    start += ["--num-cpus=1", "--num-gpus=1", "--object-store-memory=100000000"]
    start += ["--min-worker-port=0", "--max-worker-port=0"]
    nodes = []
    with ExitStack() as stack:
        short = stack.enter_context(tempfile.TemporaryDirectory())  # for the paths of sockets
        head = ["--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={short}"]
        for number, role in enumerate((head, [f"--address=127.0.0.2:{port}"])):
            role += [f"--node-ip-address=127.0.0.{2 + number}"]  # Ray takes .1 to mean the LAN
            log = tmp_path / f"node{number}.log"
            output = stack.enter_context(log.open("w"))
            unbuffered = environment | {"PYTHONUNBUFFERED": "1"}
            nodes.append(
                psutil.Popen([*start, *role], env=unbuffered, stdout=output, stderr=output)
            )
            stack.callback(lambda node=nodes[-1]: end(family(node)))
            wait_until(lambda log=log: "Ray runtime started" in log.read_text(), nodes[-1])
        yield f"127.0.0.2:{port}", environment, nodes


def actors(node):
    found = []
    for process in family(node):
        with suppress(psutil.Error):
            found += [process] * "".join(process.cmdline()).startswith("ray::Worker")
    return found


@pytest.mark.extra
def test_a_sweep_on_two_nodes_outlives_a_worker_and_its_driver(cluster, whole, models, tmp_path):
    address, environment, nodes = cluster
    args = command(models, tmp_path, f"--ray={address}", "--gpus-per-worker=1", "--no-progress")
    args, folder = [sys.executable, "-m", "site_interp", *args], tmp_path / "run"
    total, log = len(results(whole[0])), tmp_path / "driver.log"

    def held(condition):
        """Let the driver go on until the condition holds, and stop it there."""
        driver.send_signal(signal.SIGCONT)
        wait_until(condition, driver)
        driver.send_signal(signal.SIGSTOP)
        return results(folder)

    with log.open("w") as output:
        driver = subprocess.Popen(args, env=environment, stderr=output)
    try:
        first = held(lambda: list(folder.glob("embeddings/[!.]*")))
        wait_until(lambda: [len(actors(node)) for node in nodes] == [1, 1])
        end(actors(nodes[0]) + actors(nodes[1]))
        second = held(lambda: len(list(folder.glob("evaluations/[!.]*"))) >= 3)
    finally:
        driver.kill()
        driver.wait()
    assert "died, and another takes over" in log.read_text()
    assert 0 < len(first) < len(second) < total

    subprocess.run(args, env=environment, check=True, timeout=300)
    assert_same(tmp_path, whole)
    assert first.items() <= second.items() <= results(folder).items()


DRIVER = """
import contextlib, json, os, pathlib, sys, psutil, ray
from site_interp.cli import main
from site_interp.runs.cluster import connected
from site_interp.studies import sweeps

seen = {}

@contextlib.contextmanager
def watched(*args):
    with connected(*args) as cluster:
        seen["mode"] = ray.get(ray.remote(lambda: os.environ["RAY_AUTH_MODE"]).remote())
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        sockets = [one for process in family for one in process.net_connections()]
        seen["listening"] = [one.laddr.ip for one in sockets if one.status == "LISTEN"]
        yield cluster

sweeps.connected = watched
status = main(sys.argv[2:])
seen["restored"] = ray._private.ray_constants.ENABLE_RAY_CLUSTER
pathlib.Path(sys.argv[1]).write_text(json.dumps(seen))
sys.exit(status)
"""


@pytest.fixture(scope="module")
def on_ray(models, tmp_path_factory):
    """One shard on a local Ray, in a program that imported Ray first. A model of it is absent."""
    folder = tmp_path_factory.mktemp("ray")
    args = command([str(folder / "absent"), *models], folder, "--ray=local", "--shard=0/2")
    args = [sys.executable, "-c", DRIVER, folder / "seen.json", *args, "--workers=2"]
    environment = os.environ | {"RAY_AUTH_MODE": "disabled", "RAY_worker_niceness": "0"}
    with tempfile.TemporaryDirectory() as scratch:  # short enough for Ray's sockets
        environment["TMPDIR"] = scratch
        ended = subprocess.run(args, env=environment, capture_output=True, text=True, timeout=300)
        left = list(Path(scratch).glob("site-interp-*"))
    assert (folder / "seen.json").exists(), ended.stderr
    seen = json.loads((folder / "seen.json").read_text())
    return SimpleNamespace(folder=folder, ended=ended, left=left, **seen)


@pytest.mark.extra
def test_a_sweep_on_a_local_ray_gives_the_results_of_one_without(on_ray, whole, models):
    run = on_ray.folder / "run"
    fits, evaluations = (list(run.glob(f"{kind}/[!.]*")) for kind in ("fits", "evaluations"))
    assert (len(fits), len(evaluations)) == (4, 10)
    for path in fits:
        mine, theirs = (si.Injection.load(own / "fits" / path.name) for own in (run, whole[0]))
        tiny.close(mine.embedding, theirs.embedding)
        tiny.close(mine.checkpoints[4], theirs.checkpoints[4], 1e-3)
    before = results(run)
    assert main(command(models, on_ray.folder)) == 0  # the rest, without Ray
    assert before.items() < results(run).items()
    assert_same(on_ray.folder, whole)


@pytest.mark.extra
def test_a_local_ray_reports_a_model_that_fails_and_leaves_no_files(on_ray):
    assert on_ray.ended.returncode == 3 and "absent: Cannot load the model" in on_ray.ended.stderr
    assert not on_ray.left  # of workers that were killed


@pytest.mark.extra
def test_a_local_ray_listens_on_loopback_though_ray_was_imported_first(on_ray):
    assert {ip.removeprefix("::ffff:") for ip in on_ray.listening} == {"127.0.0.1"}
    assert on_ray.mode == "token" and on_ray.restored


class Died(Exception):
    pass


class Raised(Died):
    def __init__(self, cause):
        self.cause = cause


class InlineRay:
    """As much of Ray as the dispatcher uses, in this process. `fault` may spoil any reply."""

    exceptions = SimpleNamespace(RayError=Died, RayTaskError=Raised)

    def __init__(self, fault):
        self.fault, self.asked = fault, []

    def remote(self, kind):
        def start(model, options):
            self.asked.append(options)
            actor = kind(model, options | {"device_map": None})
            calls = {name: getattr(actor, name) for name in ("version", "load", "compute")}
            calls["settle_in"] = self.settle_in
            remote = {n: SimpleNamespace(remote=partial(partial, f)) for n, f in calls.items()}
            return SimpleNamespace(**remote)

        return SimpleNamespace(options=lambda **_: SimpleNamespace(remote=start))

    def settle_in(self):
        return None

    def get(self, call):
        return self.fault(call(), call)

    def wait(self, calls, timeout):
        return calls[:1], calls[1:]

    def kill(self, actor):
        pass


def dying(reply, call):
    if call.args and call.args[0].kind.name == "fits":
        raise Died("out of memory")
    return reply


def failing_gpu(reply, call):
    if call.args and call.args[0].kind.name == "fits":
        raise Raised(RuntimeError("CUDA error: an illegal memory access\nMore advice"))
    return reply


def another_copy(reply, call):
    return (
        reply._replace(value=(("other", "other"), None, "float32"))
        if call.func.__name__ == "load"
        else reply
    )


@pytest.mark.parametrize(
    ("fault", "actors", "cause"),
    [
        (lambda reply, call: reply, 1, ""),
        (dying, 3, "3 workers in a row died"),
        (failing_gpu, 3, "3 workers in a row failed at one step. CUDA error"),
        (another_copy, 1, "differs from another's"),
        (
            lambda reply, call: "0.0" if call.func.__name__ == "version" else reply,
            1,
            "has site-interp 0.0",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:A worker for")
def test_one_actor_serves_a_model_unless_it_fails(fault, actors, cause, models, task, tmp_path):
    ray, options = InlineRay(fault), OPTIONS | {"device": None}
    runs = {models[0]: si.Run(tmp_path, models[0], **options)}
    si.Run(tmp_path, models[0], **OPTIONS).score([si.studies.Trial(task)])  # so the model is known
    dispatcher = Dispatcher(Cluster(ray, 1, 1, 2), runs, options)
    cells = grid(models[:1], [task], [si.Template()], [0, 1])
    dispatcher.complete(
        [
            steps.Unit([cell], beside_site([]), lambda run, task: main_trials(run, [task]))
            for cell in cells
        ]
    )
    assert [own["device_map"] for own in ray.asked] == ["auto"] * actors  # for its two GPUs
    assert cause in dispatcher.failures[models[0]] if cause else not dispatcher.failures
    assert len(list(tmp_path.glob("fits/*"))) == (0 if cause else 2)


def test_a_gpu_error_in_this_process_fails_its_model_alone(models, task, tmp_path, monkeypatch):
    fit = fitting.run_fits

    def failing(model, *rest):
        if model.cfg.model_name == models[0]:
            raise RuntimeError("CUDA error: unspecified launch failure")
        return fit(model, *rest)

    monkeypatch.setattr(fitting, "run_fits", failing)
    scores, failures = si.studies.sweep(tmp_path, models, [task], **OPTIONS)
    assert (list(failures), set(scores["model"])) == (models[:1], {models[1]})


def test_a_ray_that_asks_for_no_token_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr("ray.__version__", "2.51.2")
    with pytest.raises(si.ClusterError, match=r"2\.52 or later"):
        si.studies.sweep(tmp_path, ["a"], si.load_tasks("demo-past"), ray="local", progress=False)
