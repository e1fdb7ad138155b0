"""The commands that run a model with an injection file: `evaluate` and `generate`."""

import csv
import dataclasses
import functools
import io
import json
import sys
import uuid
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TextIO, cast

from tyro.conf import Positional

import site_interp as si
from site_interp.cli.options import EditOptions, Holding, TaskOptions, holds_to_labels, template_for
from site_interp.cli.outputs import Outputs, source_of
from site_interp.data.loading import load_shots, shots_from
from site_interp.data.reading.inputs import Input, read_inputs, stream_inputs
from site_interp.data.reading.records import JsonNumber
from site_interp.data.task import Example
from site_interp.errors import OptionError, StorageError, require_count
from site_interp.files import require_writable_file, same_file, spreadsheet_safe, to_path
from site_interp.settings import ReadOptions, name_at
from site_interp.user_code import defined_in

_FORMATS = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".txt": "text"}


@dataclass(frozen=True, kw_only=True)
class _Answering(EditOptions):
    gates: str = "soft"
    """The gates to use: soft (as they were fitted), hard (rounded to 0 or 1), complement (the
    opposite of hard), or a number k for the top k heads."""
    template: str | None = None
    """How an example is written: 1 to 5, or your own text with {x} and {y}. The default is the
    injection's template, or else 1."""
    instruction: str | None = None
    """Text to put before every prompt. The default is the injection's instruction."""
    chat: bool | None = None
    """Write prompts in the model's chat template. By default the injection decides."""
    bos: bool | None = None
    """Start prompts with the BOS token. By default the injection decides, or else the tokenizer."""
    labels: Holding = "auto"
    """Allow only the answers in the injection's or the task's set of labels. auto does so for an
    injection of the tuned recipe. Give a baseline `on` to compare it fairly."""

    def prepare(self) -> tuple[Any, "si.Edit | None", dict[str, Any]]:
        """Return the model, the injection, and the options of `evaluate` and `generate`."""
        if self.injection is None and self.gates != "soft":
            raise OptionError("--gates needs --injection.")
        edit = self._gated(self.load_edit())
        template = template_for(edit, self.template, self.instruction, chat=self.chat, bos=self.bos)
        options = self.engine()
        options.update(template=template, allow_other_model=self.allow_other_model)
        return self.load(self.model_for(edit)), edit, options

    def _gated(self, edit: "si.Edit | None") -> "si.Edit | None":
        if self.gates == "soft":
            return edit
        if not isinstance(edit, si.Injection):
            raise OptionError(f"--gates is for an injection, and this is {edit!r}.")
        if self.gates.isdecimal():
            return edit.top(int(self.gates))
        if self.gates == "hard":
            return edit.hard()
        if self.gates == "complement":
            return edit.complement()
        raise OptionError(f"--gates is soft, hard, complement or a number, not {self.gates!r}.")


@dataclass(frozen=True, kw_only=True)
class Evaluate(_Answering, TaskOptions):
    """Score an injection, or a baseline, on a task's test items."""

    task: Positional[str]
    """The task's name, its file, or a folder with a file for each split."""
    limit: int | None = None
    """Score only so many test items, from the first."""
    n_shots: int = 0
    """The number of demonstrations in each prompt."""
    demo_sets: int | None = None
    """Share this many demonstration sets among the items, which is cheaper."""
    seed: int = 0
    """The seed that decides which demonstrations are drawn."""
    max_new_tokens: int | None = None
    """The most tokens in an answer. The default is 20, or more if the task's answers need it."""
    scorer: str | None = None
    """Your own function of (answer, target), as FILE.py:NAME. Its mean is printed too."""

    def execute(self) -> int:
        for name in ("limit", "demo_sets", "max_new_tokens"):
            require_count(name, getattr(self, name), optional=True)
        for name in ("n_shots", "seed"):
            require_count(name, getattr(self, name), 0)
        task = si.load_task(self.task, **self.read_options())
        scorer = self._scorer()
        model, injection, options = self.prepare()
        options.update(labels=holds_to_labels(self.labels, injection), scorer=scorer)
        options.update(n_shots=self.n_shots, demo_sets=self.demo_sets, seed=self.seed)
        options.update(limit=self.limit, max_new_tokens=self.max_new_tokens)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* test items were left out")  # it is printed below
            result = si.evaluate(model, task, injection, **options)
        self._print(task, result)
        return 0

    def _print(self, task: "si.Task", result: "si.Evaluation") -> None:
        setting = f"{self.n_shots}-shot"
        if self.n_shots:
            sets = f"{self.demo_sets} shared sets" if self.demo_sets else "fresh for each item"
            setting += f" ({sets})"
        if self.injection:
            setting += f", gates {self.gates}"
        if result.labels:
            setting += f", held to {len(result.labels)} labels"
        print(
            f"{task.name}, {setting}: accuracy {result.accuracy:.1%}, "
            f"exact {result.exact_accuracy:.1%}, n = {result.n}"
        )
        if result.left_out:
            print(f"{result.left_out:,} test items were left out, since the fit saw their inputs.")
        if result.labels and self.labels == "auto":
            print("note: to compare a baseline with this, give it --labels on.", file=sys.stderr)
        if not result.labels and result.examples["target"].str.contains(" ").any():
            print(f"token F1 {result.f1:.1%}")
        if self.scorer:
            print(f"{self.scorer}: {result.score:.4g}")

    def _scorer(self) -> Any:
        if self.scorer is None:
            return None
        if ".py:" not in self.scorer:
            raise OptionError(f"--scorer takes FILE.py:NAME, not {self.scorer!r}.")
        return defined_in(self.scorer, object)[0]


@dataclass(frozen=True, kw_only=True)
class Generate(_Answering):
    """Answer inputs from the command line, a file or standard input, and write as it goes.

    Lines on standard input are answered as they arrive, but a table is read whole first. A `.txt`
    file or standard input is a table if it starts as JSON does, or with a header that names an
    input column among others. A blank input keeps its place, and gets an empty answer.
    """

    inputs: Positional[tuple[str, ...]] = ()
    """The inputs, without the template. If none is given, they are read from --input."""
    input: Path | None = None
    """A table with an input column, or a text file with one input on each line. By default, or with
    -, standard input is read."""
    out: Path | None = None
    """The file to write. By default the answers go to standard output."""
    format: Literal["text", "csv", "jsonl"] | None = None
    """The output's format, where text holds the answers alone. By default the suffix of --out
    decides. Without a suffix, inputs on the command line give text, and others give csv."""
    overwrite: bool = False
    """Replace an --out that was changed, or that came from other inputs or another model."""
    max_new_tokens: int | None = None
    """The most tokens in an answer. The default is 20, or more if the task's answers need it."""
    demonstrations: str | None = None
    """A task whose training examples go before every input. If a file has no more than twice
    --n-shots rows, its first rows are used. The flags for columns apply to this file too."""
    n_shots: int | None = None
    """The number of demonstrations. The default is 10."""
    seed: int = 0
    """The seed that decides which demonstrations are drawn."""
    lines: bool = False
    """Take each whole line as an input, even if the lines look like a table."""
    reading: ReadOptions = dataclasses.field(default_factory=ReadOptions)

    def execute(self) -> int:
        require_count("max_new_tokens", self.max_new_tokens, optional=True)
        arrivals = self._arrivals()
        form = self._format()
        self._check_out()
        task, shots = self._shots()
        model, injection, options = self.prepare()
        from site_interp.engine.answers import columns_of, labels_asked
        from site_interp.engine.generation import stream_answers

        labels = labels_asked(holds_to_labels(self.labels, injection), injection, task)
        options.update(max_new_tokens=self.max_new_tokens, labels=labels, shots=shots)
        options["examples"] = task.train if task else ()
        if self.out is None and sys.stdout.isatty():  # a bar would break into the answers
            options["progress"] = False
        batches = stream_answers(model, arrivals, injection, **options)
        batch = next(batches, None)  # first, so that a fault leaves an earlier output as it was
        known = arrivals[0] if isinstance(arrivals, list) else []  # a pipe's are yet to come
        names = [name for given in known for name in given.others]
        others = list(dict.fromkeys([*names, *columns_of(labels)]))
        with self._opened(form) as file:
            if form == "csv":
                file.write(_csv([["input", "answer", *others]], csv.QUOTE_MINIMAL))
            while batch is not None:
                file.write(written(batch, form, others))
                file.flush()
                batch = next(batches, None)
        return 0

    def _arrivals(self) -> Iterable[list[Input]]:
        if self.inputs and self.input:
            raise OptionError("Give inputs on the command line or with --input, not both.")
        if self.inputs:
            return [[Input(text) for text in self.inputs]]
        if self.input and str(self.input) != "-":
            return [read_inputs(self.input, self.reading, self.lines)]
        if not self.input and sys.stdin.isatty():
            raise OptionError("Give one or more inputs, a file with --input, or a pipe.")
        return stream_inputs(cast(io.BufferedIOBase, sys.stdin.buffer), self.reading, self.lines)

    def _shots(self) -> tuple["si.Task | None", list[Example]]:
        """Return the task that --demonstrations names, if there is one, and the demonstrations."""
        if self.demonstrations is None:
            return None, shots_from((), self.n_shots, self.seed, self.reading)
        given = load_shots(self.demonstrations, self.n_shots, self.reading)
        if isinstance(given, si.Task):
            return given, shots_from(given, self.n_shots, self.seed, self.reading)
        return None, shots_from(given, None, self.seed, self.reading)  # a short file's first rows

    def _format(self) -> str:
        if self.format:
            return self.format
        suffix = self.out.suffix.lower() if self.out else ""
        if not suffix:
            return "text" if self.inputs else "csv"
        if suffix not in _FORMATS:
            raise OptionError(
                f"--out must end in .csv, .jsonl or .txt, not {suffix}. Rename it, or give "
                "--format."
            )
        return _FORMATS[suffix]

    def _check_out(self) -> None:
        if self.out is None:
            return
        sources = [self.input, self.injection, self.demonstrations]
        if not self.inputs:
            sources.append("/dev/stdin")
        if self.model and to_path(self.model).is_dir():
            sources += to_path(self.model).iterdir()
        if any(same_file(self.out, source) for source in sources if source):
            raise OptionError(f"--out {self.out} is an input of this command. Choose another.")
        require_writable_file(self.out)
        if not _is_stream(to_path(self.out)):
            self._outputs().require_free([self._target.name])

    @property
    def _target(self) -> Path:
        return to_path(self.out or "").resolve()

    def _outputs(self) -> Outputs:
        return Outputs(self._target.parent, "generate", self._source, self.overwrite)

    @functools.cached_property
    def _source(self) -> str:
        """The source of the answers. Each pipe is a new source, since its origin is unknown."""
        path = Path("/dev/stdin") if str(self.input or "-") == "-" else to_path(self.input or "")
        given = self.inputs or (path if path.is_file() else uuid.uuid4().hex)
        model = self.model_for(self.load_edit())
        return source_of("generate", given, name_at(model, self.revision))

    @contextmanager
    def _opened(self, form: str) -> Iterator[TextIO]:
        if self.out is None:
            if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
                sys.stdout.reconfigure(encoding="utf-8")
            yield sys.stdout
            return
        encoding = "utf-8-sig" if form == "csv" else "utf-8"  # without the mark, Excel misreads it
        path = to_path(self.out)
        place: AbstractContextManager[Path] = nullcontext(path)
        if not _is_stream(path):
            place = self._outputs().growing(self._target.name)
        try:
            with place as path, path.open("w", encoding=encoding, newline="") as file:
                yield file
        except OSError as error:
            raise StorageError(f"Cannot write {self.out}: {error.strerror}.") from error


def _is_stream(path: Path) -> bool:
    """Tell whether a path is a stream, such as a pipe or /dev/stdout, which is written directly."""
    is_descriptor = path == Path("/dev/stdout") or path.parent == Path("/dev/fd")
    return is_descriptor or (path.exists() and not path.is_file())


def written(batch: Iterable[tuple[Input, str]], form: str, others: Sequence[str]) -> str:
    """Return the output lines of these answers. `others` names a CSV's further columns."""
    if form == "text":
        return "".join(f"{answer}\n" for _, answer in batch)
    if form == "jsonl":
        records = [{"input": row.text, "answer": answer, **row.others} for row, answer in batch]
        return "".join(f"{_json(record)}\n" for record in records)
    rows = []
    for row, answer in batch:
        cells = [_cell(row.others.get(name)) for name in others]
        rows.append([row.text, answer, *cells])
    return _csv(rows, csv.QUOTE_ALL)


def _csv(rows: Iterable[Sequence[str]], quoting: Any) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n", quoting=quoting)
    writer.writerows(map(spreadsheet_safe, row) for row in rows)
    return text.getvalue()


def _cell(value: object) -> str:
    if isinstance(value, str):
        return value
    return "" if value is None else _json(value)


def _json(value: object) -> str:
    """Write a value as `json.dumps` does, but spell each number as it was read."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(k)}: {_json(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_json, value)) + "]"
    return value if isinstance(value, JsonNumber) else json.dumps(value)
