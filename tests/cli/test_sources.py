"""A command replaces only the files of its own source, and a failure loses no work."""

import errno
import os
import re
import shutil
import signal
import tempfile
from pathlib import Path

import pandas as pd
import pytest

import site_interp as si
from site_interp import files
from site_interp.attribution import circuit_evaluation
from site_interp.cli import main
from site_interp.cli.outputs import Outputs
from site_interp.engine import generation
from tests import tiny

PAIRS = "clean,corrupt,answer,wrong\n" + "".join(f"{i} j:,{i} k:,s,c\n" for i in range(9))
COMMANDS = {
    "attribute": ("attribute {} --method=gradient", PAIRS),
    "circuit": ("circuit {} --steps=1 --size=2", PAIRS),
    "generate": ("generate --input={} --out=out/answers.csv", "input\ncat\ndog\ncup\n"),
}
GENERATE = ["generate", "--input=a.txt", "--out=out/answers.txt", "--max-new-tokens=1"]


@pytest.fixture(autouse=True)
def loads(tmp_path, monkeypatch):
    """The names of the models that were loaded. Each of them is the same tiny model."""
    names = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(
        si, "load_model", lambda name, **options: names.append(name) or tiny.pair("llama").model
    )
    monkeypatch.setattr("site_interp.viz.export.get_plotlyjs", lambda: "")
    return names


def written(folder="out"):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def failing(number, error):
    def fail(*args, **options):
        raise error(number, os.strerror(number))

    return fail


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMANDS)
def test_another_source_is_refused_before_the_work_and_the_same_one_is_not(name, loads, capsys):
    form, text = COMMANDS[name]

    def command(source, *flags):
        out = [] if name == "generate" else ["--out=out"]
        return main([*form.format(source).split(), *out, *flags])

    Path("other").mkdir()
    for source in ("a.csv", "b.csv", "other/a.csv"):
        Path(source).write_text(text)
    assert command("a.csv") == 0
    first = written()
    other_models = (["a.csv", "--model=another"], ["a.csv", "--revision=step1"])
    for other in (["b.csv"], ["other/a.csv"], *other_models):
        assert command(*other) == 1
        assert re.search("--out.*--overwrite", capsys.readouterr().err)
    assert written() == first and len(loads) == 1

    Path("a.csv").write_text(text.replace("3 j", "3 q").replace("dog", "pen"))
    assert command(Path("other/../a.csv").absolute(), "--seed=1") == 0
    assert written() != first


def test_overwrite_hands_a_folder_to_another_source_and_removes_the_first_ones_files():
    Path("a.csv").write_text(PAIRS)
    flags = ["--method=gradient", "--limit=2", "--top=1"]
    assert main(["attribute", "a.csv", "--by-name", *flags]) == 0
    assert "by_position.csv" in written("attribution")
    assert main(["attribute", "induction", *flags]) == 1
    assert main(["attribute", "induction", "--overwrite", *flags]) == 0
    assert "by_position.csv" not in written("attribution")
    assert main(["attribute", "a.csv", *flags]) == 1


@pytest.mark.parametrize("error", [PermissionError, KeyboardInterrupt])
@pytest.mark.parametrize("move", range(5))
def test_a_write_that_fails_at_any_move_leaves_the_files_of_one_run(move, error, monkeypatch):
    outputs = Outputs(Path("out"), "attribute", "a source")
    old = {"a.csv": b"old", "b.csv": b"old", "c.csv": b"old"}
    new = {"a.csv": b"new", "b.csv": b"new"}
    outputs.write(old)
    replace = Path.replace
    moves = []

    def replace_or_fail(source, target):
        if source.suffix == ".csv":
            moves.append(source)
            if len(moves) == move + 1:
                failing(errno.EACCES, error)()
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_or_fail)
    with pytest.raises((si.StorageError, KeyboardInterrupt)) as stop:
        outputs.write(new, tidy=True)
    assert {path.name: path.read_bytes() for path in Path("out").glob("[!.]*")} == old
    if error is PermissionError:
        assert written(re.search(r"new files are in (.*)\.", str(stop.value))[1]) == new
    outputs.write(new, tidy=True)
    assert {path.name: path.read_bytes() for path in Path("out").glob("[!.]*")} == new


def test_a_disk_that_fills_during_the_work_does_not_lose_the_files(monkeypatch):
    outputs = Outputs(Path("out"), "circuit", "a source")
    outputs.write({"a.csv": b"old"})
    sync = os.fsync

    def full_in_that_folder(descriptor):
        inodes = {path.stat().st_ino for path in Path("out").rglob("*")}
        is_there = os.fstat(descriptor).st_ino in inodes
        return (failing(errno.ENOSPC, OSError) if is_there else sync)(descriptor)

    monkeypatch.setattr(os, "fsync", full_in_that_folder)
    with pytest.raises(si.StorageError, match=r"No space left.*new files are in") as stop:
        outputs.write({"a.csv": b"new"})
    assert Path("out/a.csv").read_bytes() == b"old"
    assert written(re.search(r"new files are in (.*)\.", str(stop.value))[1]) == {"a.csv": b"new"}


def test_saving_sections_replaces_all_their_files_or_none_and_never_a_folder():
    def section(value):
        return si.viz.Section("", tables={"a": si.viz.table(pd.DataFrame({"x": [value]}))})

    si.viz.save(section(1), "out")
    Path("out/a.tex").unlink()
    Path("out/a.tex/mine").mkdir(parents=True)
    before = written()
    with pytest.raises(si.StorageError, match=r"a\.tex is a folder"):
        si.viz.save(section(2), "out")
    assert written() == before and Path("out/a.tex/mine").exists()


def test_a_full_disk_is_found_before_the_model_is_loaded(loads, monkeypatch, capsys):
    def full(dir):
        file = open(os.devnull, "wb")  # noqa: SIM115
        file.write = failing(errno.ENOSPC, OSError)
        return file

    Path("a.csv").write_text(PAIRS)
    monkeypatch.setattr(files.tempfile, "TemporaryFile", full)
    assert main(["circuit", "a.csv"]) == 1 and not loads
    assert "No space left" in capsys.readouterr().err


def test_a_circuit_is_kept_when_its_tests_are_interrupted(monkeypatch):
    Path("a.csv").write_text(PAIRS)
    interrupted = failing(errno.EINTR, KeyboardInterrupt)
    monkeypatch.setattr(circuit_evaluation, "circuit_tests", interrupted)
    assert main(["circuit", "a.csv", "--steps=1", "--size=2"]) == 130
    assert len(si.Circuit.load("circuit/circuit.json")) == 2


@pytest.fixture
def after_two_answers(monkeypatch):
    """Make the next `generate` do something once it has written two of its three answers."""
    Path("a.txt").write_text("cat\ndog\ncup\n")
    stream = generation.stream_answers

    def arrange(action):
        def interrupted(*args, **options):
            monkeypatch.setattr(generation, "stream_answers", stream)
            answers = [answer for batch in stream(*args, **options) for answer in batch]
            yield answers[:2]
            action()
            yield answers[2:]

        monkeypatch.setattr(generation, "stream_answers", interrupted)

    return arrange


def named_file(capsys):
    return Path(re.search(r"answers so far are in (.*)\.", capsys.readouterr().err)[1])


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM], ids=lambda stop: stop.name)
@pytest.mark.parametrize("ran_before", [False, True])
def test_a_stopped_generate_keeps_its_answers_and_runs_again(
    stop, ran_before, after_two_answers, capsys, request
):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    if ran_before:
        assert main(GENERATE) == 0
    after_two_answers(lambda: signal.raise_signal(stop))
    assert main(GENERATE) == 128 + stop
    kept = named_file(capsys)
    start = kept.read_bytes()
    assert start.count(b"\n") == 2 and not kept.name.startswith(".")
    assert Path("out/answers.txt").read_bytes().count(b"\n") == 2 + ran_before
    assert main(GENERATE) == 0
    whole = Path("out/answers.txt").read_bytes()
    assert whole.startswith(start) and whole.count(b"\n") == 3


def test_answers_are_kept_where_a_spreadsheet_holds_the_target(
    after_two_answers, monkeypatch, capsys
):
    replace = Path.replace

    def as_on_windows(source, target):
        is_held = Path(target).name == "answers.txt"
        return (failing(errno.EACCES, PermissionError) if is_held else replace)(source, target)

    assert main(GENERATE) == 0
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", as_on_windows)
        assert main(GENERATE) == 1
    assert named_file(capsys).read_bytes() == Path("out/answers.txt").read_bytes()
    assert main(GENERATE) == 0


def test_a_target_that_is_edited_or_moved_meanwhile_loses_nothing(after_two_answers, capsys):
    assert main(GENERATE) == 0
    after_two_answers(lambda: shutil.move("out/answers.txt", "moved.txt"))
    assert main(GENERATE) == 0
    assert Path("out/answers.txt").read_bytes() == Path("moved.txt").read_bytes()
    after_two_answers(lambda: Path("out/answers.txt").write_text("mine"))
    assert main(GENERATE) == 1 and Path("out/answers.txt").read_text() == "mine"
    assert named_file(capsys).read_bytes() == Path("moved.txt").read_bytes()
