"""What the commands on pairs of prompts share: their flags, and loading what those name."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from tyro.conf import FlagCreatePairsOff, Positional

import site_interp as si
from site_interp.cli.options import DEFAULT_MODEL, EditOptions
from site_interp.cli.outputs import Outputs
from site_interp.data.pairs import CIRCUITS, CIRCUITS_MODEL, KnownCircuit, each_of
from site_interp.errors import OptionError, require_count
from site_interp.files import require_writable_file, same_file, to_path
from site_interp.settings import ReadOptions
from site_interp.user_code import defined_in

_DECODED_PAIRS = 3
_PAIR_COLUMNS = ("clean_column", "corrupt_column", "answer_column", "wrong_column")
_TASK_COLUMNS = ("input_column", "output_column", "split_column")


@dataclass(frozen=True, kw_only=True)
class _Reading(ReadOptions):
    """How PAIRS is read. The input, output and split columns are for --task."""

    header: bool = True
    """Whether a row names the columns. Without one, they are clean, corrupt, answer and wrong."""
    clean_column: str | None = None
    """The column of the clean prompts, if its name leaves that open."""
    corrupt_column: str | None = None
    """That of the corrupt prompts."""
    answer_column: str | None = None
    """That of the answers."""
    wrong_column: str | None = None
    """That of the wrong answers."""


class Loaded(NamedTuple):
    model: Any
    name: str
    """The model's."""
    pairs: Any
    built_in: KnownCircuit | None
    published: KnownCircuit | None
    """The same, if its published heads are this model's."""
    options: dict[str, Any]
    """Those that say what is run, as `attribute` takes them."""


@dataclass(frozen=True, kw_only=True)
class PairOptions(EditOptions):
    pairs: Positional[str]
    """A file with the columns clean, corrupt, answer and wrong; or ioi, or greater-than."""
    model: str | None = None
    """A Hugging Face name or a folder. By default the injection's, GPT-2 for the built-in pairs,
    or else SmolLM2-135M."""
    metric: str | None = None
    """logit_diff, nll, kl, or your own as FILE.py:NAME. By default the first that suits."""
    ablation: Literal["resample", "mean", "zero"] = "resample"
    """What replaces a component. mean and zero need no corrupt prompts."""
    task: bool = False
    """PAIRS is a task, whose prompts stand in for pairs."""
    limit: int | None = None
    """Use only the first pairs."""
    seed: int = 0
    """Decides the built-in pairs, the gates' steps and the random draws."""
    space: FlagCreatePairsOff[bool] = False
    """Join prompt and answer with a space. That is the default, but between two digits."""
    no_space: FlagCreatePairsOff[bool] = False
    """Join them as they are written."""
    bos: bool | None = None
    """Start prompts with BOS. By default, as the checkpoint's tokenizer does."""
    overwrite: bool = False
    """Replace files there that were changed, or that this command did not write."""
    reading: _Reading = field(default_factory=_Reading)

    def open(self) -> Loaded:
        require_count("seed", self.seed, 0)
        built_in = None if self.task else CIRCUITS.get(self.pairs)
        if (built_in or self.task) and any(self.position_columns().values()):
            raise OptionError("--positions is for a file of pairs.")
        pairs = built_in.pairs(seed=self.seed) if built_in else self._read()
        has_ids = isinstance(pairs, si.Pairs) and pairs.has_token_ids
        if has_ids and not self.model:
            raise OptionError(
                f"The answers of {self.pairs} are token ids, which belong to one tokenizer. Give "
                "its model in --model."
            )
        edit = self.load_edit()
        name = self.model_for(edit, CIRCUITS_MODEL if built_in else DEFAULT_MODEL)
        published = built_in if name == CIRCUITS_MODEL else None
        metric: Any = self.metric
        if metric and ".py:" in metric:
            metric = defined_in(metric, object)[0]
        elif published:
            metric = metric or published.metric
        model = self.load(name)
        if has_ids:
            _print_decoded(model, pairs)
        options = {"metric": metric, "ablation": self.ablation, "bos": self.bos, "seed": self.seed}
        options.update(edit=edit, allow_other_model=self.allow_other_model)
        return Loaded(model, name, pairs, built_in, published, options)

    def outputs(self, folder: Path, command: str, source: str, names: Sequence[str]) -> Outputs:
        """Tried before the work starts."""
        outputs = Outputs(to_path(folder), command, source, self.overwrite)
        for name in names:
            path = outputs.folder / name
            if same_file(path, self.pairs):
                raise OptionError(f"{path} holds the pairs. Give --out a folder of its own.")
            require_writable_file(path)
        outputs.require_free(names)
        return outputs

    def position_columns(self) -> dict[str, Any]:
        """As an option of `load_pairs`, for a command that names positions."""
        return {}

    def _read(self) -> Any:
        reading = dict(vars(self.reading))
        for key in _PAIR_COLUMNS if self.task else _TASK_COLUMNS:
            if reading.pop(key) is not None:
                which = "pairs, and not --task" if self.task else "--task, and not pairs"
                raise OptionError(f"--{key.replace('_', '-')} is for {which}.")
        if self.task:
            return si.load_task(self.pairs, **reading)
        if self.space and self.no_space:
            raise OptionError("Give --space or --no-space, not both.")
        space = self.space if self.space or self.no_space else None
        return si.load_pairs(self.pairs, space=space, **self.position_columns(), **reading)


def _print_decoded(model: Any, pairs: "si.Pairs") -> None:
    """Ids of another tokenizer show as answers that make no sense."""
    print("The answers are token ids, which this model reads as:")
    for pair in pairs[:_DECODED_PAIRS]:
        tokens = (*each_of(pair.answer)[:1], *each_of(pair.wrong)[:1])
        texts = [repr(model.tokenizer.decode([min(int(token), 2**31)])) for token in tokens]
        print(f"  {pair.clean[-60:]!r}: {', not '.join(texts)}")
    print(flush=True)
