"""A task embedding with its gates, and the file that holds them."""

import copy
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Literal

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from site_interp import display
from site_interp.data.heads import head_name
from site_interp.data.templates import Template, TemplateLike, to_template
from site_interp.edits.attaching import attach
from site_interp.edits.hooks import injection_hooks
from site_interp.edits.identity import ModelIdentity, require_shape
from site_interp.edits.protocol import Hook, Positions, Scope
from site_interp.edits.tensor_file import read_tensors, write_tensors
from site_interp.errors import (
    ModelMismatchError,
    OptionError,
    StorageError,
    require_count,
    require_flag,
)
from site_interp.files import PathLike
from site_interp.hub import located
from site_interp.settings.recipe import METHOD_NAMES, Method

FORMAT_VERSION = 1
Alpha = Float[Tensor, "layer head"]
Embedding = Float[Tensor, "layer head d_head"]


class Injection:
    """What to inject (`embedding`) and where (`alpha`), at the last token of a prompt.

        injection = fit(model, task)
        generate(model, ["hot"], injection.hard())
        injection.save("antonym.safetensors")

    It is immutable: properties return copies, and methods return new injections.
    """

    __slots__ = (
        "_alpha",
        "_checkpoints",
        "_embedding",
        "_history",
        "_identity",
        "_method",
        "_recipe",
        "_template",
    )

    def __init__(
        self,
        embedding: Embedding,
        alpha: Alpha,
        *,
        method: Literal["site", "mtv"] = "site",
        template: TemplateLike = 1,
        identity: ModelIdentity | None = None,
        recipe: Mapping[str, Any] | None = None,
        history: pd.DataFrame | None = None,
        checkpoints: Mapping[int, Alpha] | None = None,
    ) -> None:
        self._embedding, self._alpha = owned(embedding), owned(alpha)
        if self._embedding.ndim != 3 or self._alpha.shape != self._embedding.shape[:2]:
            raise OptionError(
                "embedding must be [layer, head, d_head] and alpha [layer, head]; got "
                f"{list(self._embedding.shape)} and {list(self._alpha.shape)}."
            )
        if not self._embedding.isfinite().all():
            raise OptionError("The embedding holds NaN or infinite values.")
        if not ((self._alpha >= 0) & (self._alpha <= 1)).all():
            raise OptionError("Every alpha must lie between 0 and 1.")
        if method not in ("site", "mtv"):
            raise OptionError(f"method must be site or mtv, not {method!r}.")
        self._method: Method = method
        self._template = to_template(template)
        self._identity = identity
        self._recipe = copy.deepcopy(dict(recipe or {}))
        self._history = None if history is None else history.copy()
        self._checkpoints = {int(step): owned(a) for step, a in (checkpoints or {}).items()}

    @property
    def embedding(self) -> Embedding:
        return self._embedding.clone()

    @property
    def alpha(self) -> Alpha:
        return self._alpha.clone()

    @property
    def template(self) -> Template:
        return self._template

    @property
    def method(self) -> Method:
        return self._method

    @property
    def scope(self) -> Scope:
        """SITE changes the last prompt token alone, and the others every later token too."""
        return "last_prompt" if self._method == "site" else "from_last_prompt"

    @property
    def identity(self) -> ModelIdentity | None:
        """The model that it was fitted on; None if it was built from bare tensors."""
        return self._identity

    @property
    def recipe(self) -> dict[str, Any]:
        """The task, seed and settings of the fit, and the step whose checkpoint was kept."""
        return copy.deepcopy(self._recipe)

    @property
    def history(self) -> pd.DataFrame:
        """A row a step: the training loss and, at checkpoints, the validation loss."""
        return pd.DataFrame() if self._history is None else self._history.copy()

    @property
    def checkpoints(self) -> dict[int, Alpha]:
        """α by step, from step 0."""
        return {step: alpha.clone() for step, alpha in self._checkpoints.items()}

    def replace(
        self, *, alpha: Alpha | None = None, embedding: Embedding | None = None
    ) -> "Injection":
        """Other tensors with the same template and model, and without the record of the fit."""
        other = Injection(
            self._embedding if embedding is None else embedding,
            self._alpha if alpha is None else alpha,
            method="mtv" if self._method == "mtv" else "site",
            template=self._template,
            identity=self._identity,
        )
        if embedding is None:
            other._embedding = self._embedding  # a study holds thousands of these
        return other

    def hard(self) -> "Injection":
        """Inject fully where α > 0.5, and nowhere else."""
        return self.replace(alpha=self._alpha > 0.5)

    def complement(self) -> "Injection":
        """Inject fully into the heads that `hard` leaves alone."""
        return self.replace(alpha=self._alpha <= 0.5)

    def top(self, k: int) -> "Injection":
        """Inject fully into the k heads of highest α. Ties go to the lower layer, then head."""
        require_count("k", k, 0)
        if k > self._alpha.numel():
            raise OptionError(f"k is {k}, but there are only {self._alpha.numel()} heads.")
        return self.replace(alpha=highest(self._alpha, k))

    def heads(self) -> list[str]:
        """The heads with α > 0.5, as names like `L12H3`."""
        return [head_name(layer, head) for layer, head in (self._alpha > 0.5).nonzero().tolist()]

    def hooks(self, positions: Positions = None) -> list[Hook]:
        """Hooks for ONE forward pass, at each row's position (by default its last real token)."""
        return injection_hooks(self._embedding, self._alpha, positions=positions)

    def attach(self, model: Any, *, allow_other_model: bool = False) -> AbstractContextManager[Any]:
        """Inject in each call to `model` inside a `with` block, at the tokens of `scope`."""
        return attach(model, self, allow_other_model=allow_other_model)

    def check_model(self, model: Any, *, allow_other_model: bool = False) -> None:
        """Refuse a model of another shape and, unless allowed, one with other weights."""
        require_flag("allow_other_model", allow_other_model)
        require_shape(model, tuple(self._embedding.shape))
        if self._identity is None or allow_other_model:
            return
        given = ModelIdentity.of(model)
        if not self._identity.matches(given):
            raise ModelMismatchError(
                f"The injection was fitted on {self._identity.name}, and the weights of "
                f"{given.name} differ. To apply it anyway, pass allow_other_model=True "
                "(--allow-other-model)."
            )

    def require_own_hooks(self, job: str) -> None:
        """Refuse a subclass with other hooks, where the tensors would be used without them."""
        for name in ("hooks", "scope"):
            owner = next(kind for kind in type(self).__mro__ if name in vars(kind))
            if not owner.__module__.startswith("site_interp.") or name in getattr(
                self, "__dict__", ()
            ):
                raise OptionError(
                    f"{type(self).__name__} has its own {name}, which {job} would ignore. "
                    "evaluate and generate take it."
                )

    def _own_tensors(self) -> dict[str, Tensor]:
        """Those that decide what it does, by their names in its file."""
        return {"embedding": self.embedding, "alpha": self.alpha}

    def _own_details(self) -> dict[str, Any]:
        return {}

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, atomically."""
        tensors = self._own_tensors()
        tensors |= {f"checkpoint.{step}": alpha for step, alpha in self._checkpoints.items()}
        details = {
            "method": self._method,
            **self._own_details(),
            "model": self._identity and dataclasses.asdict(self._identity),
            "template": dataclasses.asdict(self._template),
            "recipe": self._recipe,
            "history": None if self._history is None else self._history.to_dict("list"),
        }
        write_tensors(path, "injection", FORMAT_VERSION, tensors, details)

    @classmethod
    def load(
        cls, path: PathLike, filename: str | None = None, *, revision: str | None = None
    ) -> "Injection":
        """Read a saved injection, refusing a damaged file or one from a newer release.

            Injection.load("antonym.safetensors")
            Injection.load("OWNER/REPOSITORY", "antonym.safetensors", revision="main")

        With a `filename`, `path` is a Hugging Face repository or a local folder. Loading runs no
        code, but an injection can steer a model in ways that its record does not tell.
        """
        path = located(path, filename, revision)
        tensors, details = read_tensors(path, "injection", FORMAT_VERSION)
        try:
            model, history = details["model"], details["history"]
            steps = sorted(int(name.split(".")[1]) for name in tensors if "." in name)
            kind: Any = (
                cls if details["method"] == "site" else partial(cls, method=details["method"])
            )
            if details["method"] == "fv":
                from site_interp.edits.function_vector import FunctionVector

                own = {name: tensors[name] for name in ("vector", "indirect_effect")}
                kind = partial(FunctionVector, layer=details["layer"], **own)
            return kind(
                tensors["embedding"],
                tensors["alpha"],
                template=Template(**details["template"]),
                identity=model and ModelIdentity.from_json(model),
                recipe=details["recipe"],
                history=None if history is None else pd.DataFrame(history),
                checkpoints={step: tensors[f"checkpoint.{step}"] for step in steps},
            )
        except (KeyError, TypeError, ValueError, OptionError) as error:
            raise StorageError(f"{path} is damaged: {error!r}.") from error

    def __repr__(self) -> str:
        layers, heads = self._alpha.shape
        model = f", model={self._identity.name!r}" if self._identity else ""
        model += f", method={self._method!r}" if self._method != "site" else ""
        chosen = int((self._alpha > 0.5).sum())
        return f"Injection({layers} layers × {heads} heads, {chosen} with α > 0.5{model})"

    def _repr_html_(self) -> str:
        facts = {"heads with α > 0.5": f"{len(self.heads())} of {self._alpha.numel()}"}
        facts |= {"model": self._identity.name} if self._identity else {}
        facts |= {k: self._recipe[k] for k in ("task", "seed", "sparsity") if k in self._recipe}
        return display.card(
            f"Injection ({METHOD_NAMES[self._method]})",
            facts,
            display.head_map(self._alpha.tolist()),
        )


def highest(scores: Float[Tensor, "layer head"], k: int) -> Alpha:
    """1 for the k highest scores, and 0 elsewhere. Ties go to the lower layer, then head."""
    chosen = torch.zeros(scores.numel())
    chosen[scores.flatten().argsort(descending=True, stable=True)[:k]] = 1
    return chosen.view(scores.shape)


def stacked(
    injections: Sequence[Injection | None], device: torch.device
) -> tuple[Float[Tensor, "own layer head d_head"], list[int], Float[Tensor, "row layer head"]]:
    """The distinct embeddings, each row's number among them, and the α's. None has α = 0."""
    some = next(filter(None, injections))
    rows = [row or some.replace(alpha=torch.zeros_like(some._alpha)) for row in injections]
    distinct = {id(row._embedding): row._embedding for row in rows}
    numbers = {key: number for number, key in enumerate(distinct)}
    return (
        torch.stack(list(distinct.values())).to(device),
        [numbers[id(row._embedding)] for row in rows],
        torch.stack([row._alpha for row in rows]).to(device),
    )


def check_models(
    injections: Iterable[Injection | None], model: Any, allow_other_model: bool = False
) -> None:
    """`check_model`, once for each identity and shape among the injections."""
    for injection in {(i.identity, i._embedding.shape): i for i in injections if i}.values():
        injection.check_model(model, allow_other_model=allow_other_model)


def owned(values: Any) -> Tensor:
    """A copy in fp32, on the CPU."""
    with torch.inference_mode(False):  # or it could never take part in a backward pass
        return torch.as_tensor(values).detach().to("cpu", torch.float32, copy=True).contiguous()
