"""An edit: some tensors, a hook point, and one function of the activation there."""

import copy
import dataclasses
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self

import pandas as pd
from torch import Tensor

from site_interp.code_digest import is_built_in
from site_interp.data.prompts import Template, TemplateLike, to_template
from site_interp.data.scoring import to_labels
from site_interp.edits.batch import Change, one_pass_hooks
from site_interp.edits.declaration import (
    checked_constant,
    checked_field,
    declaration_of,
    has_layer_axis,
    require_apply,
    require_axes,
)
from site_interp.edits.files import (
    Record,
    class_note,
    read_edit_file,
    restored,
    without_local_paths,
    write_edit_file,
)
from site_interp.edits.injection_format import (
    digested_state,
    stored_arguments,
    to_injection_format,
)
from site_interp.edits.interventions import (
    Positions,
    Scope,
    check_edits,
    require_scope,
    require_suited,
)
from site_interp.errors import ModelMismatchError, OptionError, require_count
from site_interp.files import PathLike
from site_interp.hub import located
from site_interp.models.hook_points import Hook, axis_sizes, require_changeable, usual_name
from site_interp.models.identity import ModelIdentity

_PARTS_OF_SCOPES = {
    "last_prompt": ["last_prompt"],
    "from_last_prompt": ["last_prompt", "generated"],
    "generated": ["generated"],
    "all": ["prompt", "generated"],
}


class Edit:
    """The base class of every edit. An edit changes the activation at one hook point.

    A subclass declares a `point`, a `scope`, annotated fields, and a function `apply`:

        class ScaleMLPs(si.Edit):
            point = "hook_mlp_out"
            scope = "last_prompt"
            gate: Float[Tensor, " layer"]

            @staticmethod
            def apply(x, gate):
                return x * gate[..., None]

        edit = ScaleMLPs(gate=torch.ones(30))

    The first axis of every tensor field is the layer. The exception is a field whose first axis is
    annotated as `d_model`: its value is used in all layers. A field that is not a tensor holds a
    number, text or None, and is passed to `apply` unchanged.

    `apply` gets the activations of some tokens, as [..., features], and returns the changed
    activations. It gets each tensor field without its layer axis, but with leading axes that
    broadcast against the `...`. If `apply` takes an argument `generated`, it is called separately
    for prompt tokens and for generated tokens, and that argument says which it has.

    An edit is immutable. A subclass may check its fields in `__post_init__`. A subclass may also
    define `hooks` instead of `apply`, but it then cannot share a forward pass with other edits.

    Args:
        layers: The blocks that the edit acts in. By default it acts in all blocks.
        scope: The tokens to change, in place of the class's `scope`.
        point: The hook point to change, in place of the class's `point`.
        template: The template of the prompts that the edit is meant for. The default is the paper's
            first template.
        fields: A value for each annotated field.
    """

    point: str
    """The hook point that the edit changes, named within its block, such as `hook_mlp_out`."""
    scope: Scope = "last_prompt"
    """The tokens that the edit changes: `last_prompt` (the last prompt token), `from_last_prompt`
    (that token and every generated token), `generated` (only the generated tokens) or `all`."""

    def __init__(
        self,
        *,
        layers: Iterable[int] | None = None,
        scope: Scope | None = None,
        point: str | None = None,
        template: TemplateLike | None = None,
        **fields: Any,
    ) -> None:
        kind = type(self)
        name = kind.__name__
        declared = declaration_of(kind, Edit)
        defaults = {key: getattr(kind, key) for key in declared.constants if hasattr(kind, key)}
        given = defaults | fields
        names = [*declared.axes, *declared.constants]
        if given.keys() != set(names):
            raise OptionError(f"{name} has the annotated fields {names}, but got {list(fields)}.")
        if scope not in (None, kind.scope):
            vars(self)["scope"] = scope
        if point not in (None, getattr(kind, "point", None)):
            vars(self)["point"] = point
        for key in declared.constants:
            setattr(self, key, checked_constant(f"{name}.{key}", given[key]))
        self._tensors = {
            key: checked_field(f"{name}.{key}", given[key], axes)
            for key, axes in declared.axes.items()
        }
        if layers is None and kind.layers is not Edit.layers:  # a subclass may set layers = (3,)
            layers = self.layers
        self._layers = None if layers is None else _layer_numbers(layers)
        self._record = Record(None if template is None else to_template(template))
        self._check_declaration([*names, "generated"] if declared.tells_generated else names)
        self.__post_init__()

    def __post_init__(self) -> None:
        """A subclass may check its fields here. This runs whenever the fields are set."""

    def __getattr__(self, name: str) -> Any:
        if "_record" not in vars(self) and name in ("_record", "_tensors", "_layers"):
            raise OptionError(
                f"{type(self).__name__} must use Edit's __init__, which no dataclass does. Remove "
                "@dataclass, or call super().__init__() with the fields."
            )
        if name not in vars(self).get("_tensors", ()):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return self._tensors[name].clone()

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._tensors]

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and "_record" in vars(self):
            raise AttributeError(f"An edit is immutable. To change {name}, build a new edit.")
        super().__setattr__(name, value)

    @property
    def template(self) -> Template:
        """The template of the prompts that the edit is meant for."""
        return self._record.template or Template()

    @property
    def layers(self) -> tuple[int, ...]:
        """The blocks that the edit acts in."""
        return self._blocks()

    @property
    def labels(self) -> tuple[str, ...]:
        """The closed set of answers of the edit's task. It is empty for free-text answers."""
        return self._record.labels

    @property
    def identity(self) -> ModelIdentity | None:
        """The model that the edit was fitted on, or None if the edit was built from tensors."""
        return self._record.identity

    @property
    def recipe(self) -> dict[str, Any]:
        """The task, seed and settings of the edit's fit, and the step of the checkpoint it kept."""
        return copy.deepcopy(self._record.recipe)

    @property
    def history(self) -> pd.DataFrame:
        """The losses of the edit's fit, with a row for each step. It is empty if none were kept.

        The columns are `step`, `loss` (the training loss) and `validation_loss`, which is NaN
        between checkpoints. A fit by gradient descent also has the column `penalty`.
        """
        return pd.DataFrame() if self._record.history is None else self._record.history.copy()

    @property
    def runs_alone(self) -> bool:
        """Whether the edit has hooks of its own, and so cannot share a pass with other edits."""
        return not is_built_in(type(self).hooks)

    def hooks(self, positions: Positions = None) -> list[Hook]:
        """Return TransformerLens hooks that apply the edit in one forward pass, and only one.

        `positions` holds the position of each row's last prompt token. By default that is the row's
        last real token. Any tokens after it count as generated. If an `Intervention` asks for these
        hooks while the engine or `attach` is generating, the token at `positions` counts as
        generated too.
        """
        return one_pass_hooks(self._changes(), positions, self._check_shape)

    def attach(self, model: Any, *, allow_other_model: bool = False) -> AbstractContextManager[Any]:
        """Apply the edit in every call to a model, inside a `with` block. See `si.attach`."""
        from site_interp.serving.attach import attach  # imported late, because it imports edits

        return attach(model, self, allow_other_model=allow_other_model)

    def check_model(self, model: Any, *, allow_other_model: bool = False) -> None:
        """Raise an error if the edit's hook point or shapes do not suit the model.

        A model with other weights than the edit was fitted on is refused too, unless you pass
        `allow_other_model`.
        """
        check_edits([m for m in self._members() if m is not self], model, allow_other_model)
        require_suited([self], model, allow_other_model)

    def save(self, path: PathLike) -> None:
        """Write the edit to a safetensors file, atomically, with no code and no local path."""
        tensors, details = self._stored()
        write_edit_file(path, tensors, without_local_paths(details))

    @classmethod
    def load(
        cls,
        path: PathLike,
        filename: str | None = None,
        *,
        revision: str | None = None,
        allow_changed_class: bool = False,
    ) -> Self:
        """Return the edit saved in a file. A damaged file, or one from a newer release, is refused.

            ScaleMLPs.load("gates.safetensors")
            Injection.load("OWNER/REPOSITORY", "antonym.safetensors", revision="main")

        With a `filename`, `path` is a Hugging Face repository or a local folder. Loading never
        imports or runs anything that the file names, so the edit's class must be defined already.
        If the class's code has changed since the edit was saved, the file is refused, unless you
        pass `allow_changed_class`. Test an edit from someone else before you trust it, because it
        can steer a model in ways that its record does not show.
        """
        path = located(path, filename, revision)
        return restored(cls, Edit, path, *read_edit_file(path), allow_changed_class)

    def replace(self, **fields: Tensor) -> Self:
        """Return a copy with new values, of the same shapes, in some tensor fields.

        The copy keeps the template, the model's identity and the labels. It drops the fit's recipe,
        history and checkpoints.
        """
        tensors = {}
        for name, value in fields.items():
            old = self._tensors.get(name)
            if old is None or getattr(value, "shape", None) != old.shape:
                raise OptionError(
                    f"{self!r} has no tensor field {name} of that shape. Give one of the fields "
                    "shown, as a tensor of the shape shown."
                )
            tensors[name] = checked_field(f"{type(self).__name__}.{name}", value, None)
        other = self._with_tensors(**tensors).with_record(recipe={}, history=None, checkpoints={})
        other.__post_init__()
        return other

    def with_record(self, **record: Any) -> Self:
        """Return a copy with another `template`, `identity`, `recipe`, `history` or `labels`."""
        if record.get("labels"):
            record["labels"] = to_labels(record["labels"])
        if record.get("template") is not None:
            record["template"] = to_template(record["template"])
        other = copy.copy(self)
        other._record = dataclasses.replace(self._record, **record)
        return other

    def _with_tensors(self, **tensors: Tensor) -> Self:
        """Return a copy that holds these very tensors, unchecked, so that gradients reach them."""
        other = copy.copy(self)
        other._tensors = self._tensors | tensors
        return other

    def _check_declaration(self, arguments: Sequence[str]) -> None:
        """Check the scope, fields, point and `apply`, which must take x and then `arguments`."""
        name = type(self).__name__
        require_scope(self.scope, name)
        if len(depths := self._depths()) > 1:
            raise OptionError(
                f"{name}: every field starts with the layer axis, but they have {sorted(depths)} "
                "layers. Give all fields the same number of layers."
            )
        has_own_apply = hasattr(self, "apply") and not is_built_in(self.apply)
        if self.runs_alone and not has_own_apply:
            return
        if not isinstance(getattr(self, "point", None), str):
            raise OptionError(f'{name} needs a point, such as point = "hook_mlp_out".')
        require_apply(type(self), arguments)
        if not depths and self._layers is None:
            raise OptionError(f"{name} has no tensor field with a layer axis, so give it layers=.")

    def _changes(self) -> list[Change]:
        """Return the edit's changes: one, or up to two if `apply` takes `generated`."""
        declared = declaration_of(type(self), Edit)
        point = usual_name(self.point)
        require_changeable(point)
        layers = self._blocks()
        tensors = dict(self._tensors)
        depth = max(layers, default=0) + 1
        for name, axes in declared.axes.items():
            if not has_layer_axis(axes):
                tensors[name] = tensors[name].expand(depth, *tensors[name].shape)
        apply = type(self).apply  # type: ignore[attr-defined]
        constants = {name: getattr(self, name) for name in declared.constants}
        if not declared.tells_generated:
            return [Change(apply, point, self.scope, tensors, constants, layers)]
        return [
            Change(
                apply, point, part, tensors, constants | {"generated": part == "generated"}, layers
            )
            for part in _PARTS_OF_SCOPES[self.scope]
        ]

    def _depths(self) -> set[int]:
        """Return the sizes of the fields' layer axes."""
        axes = declaration_of(type(self), Edit).axes
        return {len(tensor) for name, tensor in self._tensors.items() if has_layer_axis(axes[name])}

    def _blocks(self) -> tuple[int, ...]:
        if self._layers is not None:
            return self._layers
        return tuple(range(max(self._depths(), default=0)))

    def _members(self) -> list[Any]:
        """Return the edits and interventions that this edit applies, in order."""
        return [self]

    def _check_shape(self, model: Any) -> None:
        name = type(self).__name__
        sizes = axis_sizes(model)
        for field_name, axes in declaration_of(type(self), Edit).axes.items():
            require_axes(f"{name}.{field_name}", self._tensors[field_name], axes, sizes)
        if max(self._blocks(), default=0) >= sizes["layer"]:
            raise ModelMismatchError(
                f"{name} acts in block {max(self._blocks())}, but the model has {sizes['layer']} "
                "blocks. Blocks are counted from 0."
            )

    def _stored(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return the tensors and the JSON details that the edit's file holds."""
        tensors = {name: tensor.detach().cpu().clone() for name, tensor in self._tensors.items()}
        arguments = {
            "layers": self._layers,
            "scope": self.scope,
            "point": getattr(self, "point", None),
        }
        for name in declaration_of(type(self), Edit).constants:
            arguments[name] = getattr(self, name)
        details = class_note(type(self)) | {"arguments": arguments} | self._record.to_json()
        return tensors | self._record.to_tensors(), to_injection_format(self, details)

    @classmethod
    def _from_stored(cls, tensors: dict[str, Tensor], details: dict[str, Any]) -> Self:
        record, fields = Record.from_file(tensors, details)
        arguments: dict[str, Any] = stored_arguments(cls, details) | fields
        edit = cls.__new__(cls)
        Edit.__init__(edit, **arguments)
        edit._record = record
        return edit

    _digested_state = digested_state

    def __repr__(self) -> str:
        fields = [f"{name}={list(tensor.shape)}" for name, tensor in self._tensors.items()]
        if self._layers is not None:
            fields.append(f"layers={list(self._layers)}")
        return f"{type(self).__name__}({', '.join([*fields, f'scope={self.scope!r}'])})"


def _layer_numbers(layers: Iterable[int]) -> tuple[int, ...]:
    listed = list(layers) if isinstance(layers, Iterable) else [layers]
    for layer in listed:
        require_count("A layer", layer, 0)
    return tuple(sorted(set(map(int, listed))))
