"""The flags that the commands on pairs of prompts share, and the loading of what they name."""

import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from tyro.conf import FlagCreatePairsOff, Positional

import site_interp as si
from site_interp.cli.options import DEFAULT_MODEL, EditOptions, template_for
from site_interp.cli.outputs import Outputs, source_of
from site_interp.data.built_in_pairs import BUILT_IN_PAIRS, CIRCUITS, CIRCUITS_MODEL, KnownCircuit
from site_interp.data.catalogue import entries
from site_interp.data.pairs import each_of
from site_interp.errors import OptionError, require_count
from site_interp.files import require_room, require_writable_file, same_file, to_path
from site_interp.settings import CORRUPTIONS, ReadOptions, name_at
from site_interp.user_code import defined_in

_DECODED_PAIRS = 3
_PAGE_BYTES = 6 * 10**6  # the room that a page needs, mostly for plotly's code
_PAIR_COLUMNS = ("clean_column", "corrupt_column", "answer_column", "wrong_column")
_TASK_COLUMNS = ("input_column", "output_column", "split_column")


@dataclass(frozen=True, kw_only=True)
class _Reading(ReadOptions):
    """How PAIRS is read. The input, output and split columns apply only with --task."""

    header: bool = True
    """Whether a header row names the columns. Without one, the columns are clean, corrupt, answer
    and wrong, in that order."""
    clean_column: str | None = None
    """The column of the clean prompts, if the columns' names do not show which it is."""
    corrupt_column: str | None = None
    """The column of the corrupt prompts."""
    answer_column: str | None = None
    """The column of the answers."""
    wrong_column: str | None = None
    """The column of the wrong answers."""


class Loaded(NamedTuple):
    model: Any
    name: str
    """The model's name."""
    pairs: Any
    draw: Callable[..., "si.Pairs"] | None
    """A function that draws more of the built-in pairs. It is None for other pairs."""
    published: KnownCircuit | None
    """The published circuit for the built-in pairs, if it was found in this model."""
    options: dict[str, Any]
    """The options that say what is run, as `attribute` takes them."""
    outputs: Outputs

    @property
    def marks(self) -> dict[str, Any]:
        """The options that mark the published circuit's heads in a figure."""
        if self.published is None:
            return {}
        return {"marked": self.published.heads, "marked_by": self.published.credit}


@dataclass(frozen=True, kw_only=True)
class PairOptions(EditOptions):
    pairs: Positional[str]
    """A file with the columns clean, corrupt, answer and wrong, or the name of built-in pairs: ioi,
    greater-than or induction."""
    model: str | None = None
    """A Hugging Face name or a folder. The default is the model that --injection was fitted on.
    Otherwise it is GPT-2 for the built-in pairs, and SmolLM2-135M for other pairs."""
    metric: str | None = None
    """The metric: logit_diff, nll, kl, answer_diff, answer_nll, or your own as FILE.py:NAME. The
    default is logit_diff if the pairs have wrong answers. Otherwise it is nll, which scores only
    the answer's first token."""
    ablation: Literal["resample", "mean", "zero"] = "resample"
    """What replaces a component's activation: its value on the corrupt prompt (resample), its mean
    over the clean prompts, or zero. mean and zero need no corrupt prompts."""
    task: bool = False
    """Read PAIRS as a task, and make the pairs from the task's prompts."""
    n_shots: int | None = None
    """The number of demonstrations in each prompt of a --task. The default is 10."""
    corrupt: str | None = None
    """What the corrupt prompt of a --task changes: answers (the default, which shuffles the
    demonstrations' answers), query or instruction. You can also give the name or file of another
    task, whose demonstrations the corrupt prompt then gets."""
    template: str | None = None
    """The template of a --task's examples: one of the paper's, 1 to 5, or your own with {x} for the
    input and {y} for the answer.
    """
    instruction: str | None = None
    """The text to put before every prompt of a --task."""
    positions: tuple[str, ...] = ()
    """Columns whose names become names of token positions. Each such column holds a word of the
    clean prompt."""
    line_up: int | None = None
    """Show how the pair with this number, counted from 1, is tokenized, and stop. Each token is
    printed with its part of the prompt and with the corrupt token that stands in for it."""
    limit: int | None = None
    """Use only this many pairs, from the start."""
    seed: int = 0
    """The seed for generating the built-in pairs, for fitting gates, and for other random draws."""
    space: FlagCreatePairsOff[bool] = False
    """Always join a prompt and its answer with a space. By default, a space is put where a writer
    would put one. Between two digits, you must choose --space or --no-space."""
    no_space: FlagCreatePairsOff[bool] = False
    """Join a prompt and its answer exactly as they are written."""
    bos: bool | None = None
    """Whether prompts start with the BOS token. By default the checkpoint's tokenizer decides."""
    overwrite: bool = False
    """Replace files in --out that you changed, or that came from other pairs or another model."""
    reading: _Reading = field(default_factory=_Reading)

    def run(
        self, folder: Path, command: str, names: Sequence[str], work: Callable[[Loaded], None]
    ) -> int:
        """Do a command's work, which writes the files of these names into the folder."""
        loaded = self._open(folder, command, names)
        if self.line_up is not None:
            self._print_line_up(loaded, self.line_up - 1)
            return 0
        from site_interp.engine.jobs import running
        from site_interp.models.packing import packed_weights

        with running(loaded.model, **self.engine()), packed_weights(loaded.model.blocks):
            work(loaded)
        return 0

    def _open(self, folder: Path, command: str, names: Sequence[str]) -> Loaded:
        """Read the pairs, check that the named files can be written, and load the model."""
        require_count("seed", self.seed, 0)
        require_count("limit", self.limit, optional=True)
        require_count("--line-up", self.line_up, optional=True)
        draw = None if self.task else BUILT_IN_PAIRS.get(self.pairs)
        if (draw or self.task) and self.positions:
            raise OptionError(
                "--positions is for a file of pairs. Leave it out for built-in pairs or --task."
            )
        if (draw or self.task) and (self.space or self.no_space):
            raise OptionError(
                "--space and --no-space are for a file of pairs. Leave them out for built-in pairs "
                "or --task. To change the space before a task's answers, give --template."
            )
        pairs = draw(seed=self.seed) if draw else self._read()
        has_ids = isinstance(pairs, si.Pairs) and pairs.has_token_ids
        if has_ids and not self.model:
            raise OptionError(
                f"{self.pairs} holds token ids, which belong to one tokenizer. Give its model in "
                "--model."
            )
        edit = self.load_edit()
        name = self.model_for(edit, CIRCUITS_MODEL if draw else DEFAULT_MODEL)
        published = CIRCUITS.get(self.pairs) if draw and name == CIRCUITS_MODEL else None
        options = self._options(edit, published)
        is_named = draw or (self.task and self.pairs in entries())
        given = self.pairs if is_named else to_path(self.pairs)
        source = source_of(command, given, name_at(name, self.revision))
        outputs = Outputs(to_path(folder), command, source, self.overwrite)
        if self.line_up is None:
            self._require_free(outputs, names)
        model = self.load(name)
        if has_ids:
            _print_decoded(model, pairs)
        return Loaded(model, name, pairs, draw, published, options, outputs)

    def _print_line_up(self, loaded: Loaded, pair: int) -> None:
        rows = si.line_up(loaded.model, loaded.pairs, pair=pair, limit=self.limit, **loaded.options)
        quoted = {name: rows[name].map(repr) for name in ("token", "corrupt_token")}
        print(rows.assign(**quoted).to_string(index=False))

    def files(
        self,
        loaded: Loaded,
        frames: Mapping[str, Any],
        pages: Mapping[str, Sequence["si.viz.Section"]],
        settings: Mapping[str, object],
    ) -> dict[str, bytes]:
        """Return the CSV of each frame that is not None, and each page with these settings."""
        from site_interp.viz.export import report_page
        from site_interp.viz.tables import to_csv

        shown = {"Model": loaded.name, **settings}
        if self.injection:
            shown["Edit"] = self.injection
        if loaded.published:
            shown["Published heads"] = loaded.published.credit
        title = f"{loaded.pairs.name} on {loaded.name}"
        files = {name: to_csv(own).encode() for name, own in frames.items() if own is not None}
        return files | {name: report_page(own, title, shown) for name, own in pages.items()}

    def _options(self, edit: "si.Edit | None", published: KnownCircuit | None) -> dict[str, Any]:
        metric: Any = self.metric
        if metric and ".py:" in metric:
            metric = defined_in(metric, object)[0]
        elif published:
            metric = metric or published.metric
        options = {"metric": metric, "ablation": self.ablation, "bos": self.bos, "seed": self.seed}
        options.update(edit=edit, allow_other_model=self.allow_other_model, n_shots=self.n_shots)
        is_task = self.corrupt not in (None, *CORRUPTIONS)
        options["corrupt"] = si.load_task(str(self.corrupt)) if is_task else self.corrupt
        if self.template is not None or self.instruction is not None:
            options["template"] = template_for(edit, self.template, self.instruction)
        return options

    def _require_free(self, outputs: Outputs, names: Sequence[str]) -> None:
        for name in names:
            path = outputs.folder / name
            if same_file(path, self.pairs):
                raise OptionError(f"{path} holds the pairs. Give --out a folder of its own.")
            require_writable_file(path)
        outputs.require_free(names)
        require_room(outputs.folder, _PAGE_BYTES)

    def _read(self) -> Any:
        reading = dict(vars(self.reading))
        for key in _PAIR_COLUMNS if self.task else _TASK_COLUMNS:
            if reading.pop(key) is not None:
                which = "pairs, and not --task" if self.task else "--task, and not pairs"
                raise OptionError(f"--{key.replace('_', '-')} is for {which}.")
        if self.task:
            return si.load_task(self.pairs, **reading)
        if reading.pop("first_answer"):
            raise OptionError("--first-answer is for --task. Pairs may list several answers.")
        if self.space and self.no_space:
            raise OptionError("Give --space or --no-space, not both.")
        space = self.space if self.space or self.no_space else None
        return si.load_pairs(self.pairs, space=space, positions=self.positions or None, **reading)


def _print_decoded(model: Any, pairs: "si.Pairs") -> None:
    """Print the first pairs as text, so that the user can spot ids from another tokenizer."""

    def decoded(tokens: Sequence[int]) -> str:
        return model.tokenizer.decode([min(int(token), 2**31) for token in tokens])

    print("The pairs hold token ids, which this model reads as:")
    for pair in pairs[:_DECODED_PAIRS]:
        tokens = (*each_of(pair.answer)[:1], *each_of(pair.wrong)[:1])
        texts = [repr(x if isinstance(x, str) else decoded([x])) for x in tokens]
        prompt = pair.clean if isinstance(pair.clean, str) else decoded(pair.clean)
        print(f"  {prompt[-60:]!r}: {', not '.join(texts)}")
    print(flush=True)


def print_wrapped(text: str) -> None:
    lines = [textwrap.fill(line, 100) if len(line) > 100 else line for line in text.splitlines()]
    print("\n".join(lines))
