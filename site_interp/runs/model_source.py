"""A run's model: known by its content, and loaded only when there is work for it.

Results are keyed by a digest of the model's whole content. Computing that digest needs the loaded
model, so the folder notes it beside a cheap stamp of the model's files. While the stamp is
unchanged, or the files are not on this machine, the noted digest is used without loading the model.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch

from site_interp.errors import ModelError, OptionError, StorageError
from site_interp.files import digest
from site_interp.models.architecture import head_shape
from site_interp.models.bridges import foreign_hook, model_dtype
from site_interp.models.hook_points import is_attached, lock_of
from site_interp.models.loading import load_model, load_shape, load_vocabulary
from site_interp.models.placement import dtype_name
from site_interp.progress import say
from site_interp.runs import migrations
from site_interp.runs.fingerprints import Fingerprint, file_stamp, memory_stamp
from site_interp.runs.folder import Folder
from site_interp.settings import name_at

if TYPE_CHECKING:
    from transformer_lens.model_bridge import TransformerBridge


class ModelSource:
    def __init__(self, folder: Folder, model: Any, loading: dict[str, Any]) -> None:
        """`model` is a name or a bridge, and `loading` holds the options of `load_model`."""
        self._folder = folder
        self._loading = loading
        self._shape_checks: list[Callable[[int, int], None]] = []
        named = isinstance(model, str | os.PathLike)
        self.name: str = os.fspath(model) if named else model.cfg.model_name
        self.revision: str | None = loading["revision"]
        self._noted_name = name_at(self.name, self.revision)
        self._dtype_key = digest(self._noted_name, loading["quantization"])[:32]
        asked = loading["dtype"]
        self.dtype = self._folders_dtype() if asked == "auto" else dtype_name(asked)
        """The dtype's name. It is `auto` until the folder, or loading the model, decides it."""
        self._bridge: Any = None
        self._vocabulary: Any = None
        self._key: str | None = None
        self._keys_by_stamp: dict[str, str] | None = None
        """The model's key for each memory stamp. It is None until the user can edit the model."""
        if not named:
            self.dtype = str(model_dtype(model)).removeprefix("torch.")
            self._bridge = model
            self._keys_by_stamp = {}

    def check_first(self, check_shape: Callable[[int, int], None]) -> None:
        """Call a function with the model's layers and heads, before any weights are loaded."""
        if self.loaded:
            check_shape(*head_shape(self._bridge)[:2])
        self._shape_checks.append(check_shape)

    def check_shape(self, layers: int, heads: int) -> None:
        for check in self._shape_checks:
            check(layers, heads)

    @property
    def loading(self) -> dict[str, Any]:
        """The options of `load_model`."""
        return self._loading | {"dtype": self.dtype}

    @property
    def _note_key(self) -> str:
        return note_key(self._noted_name, self.dtype, self._loading["quantization"])

    @property
    def vocabulary(self) -> Any:
        """The vocabulary that a `Prompter` needs. Getting it loads no weights."""
        if self._bridge is not None:
            return self._bridge
        if self._vocabulary is None:
            self._vocabulary = load_vocabulary(self.name, self.revision)
        return self._vocabulary

    @property
    def is_quantised(self) -> bool:
        config = self._bridge.original_model.config if self._bridge is not None else None
        return bool(self._loading["quantization"] or getattr(config, "quantization_config", None))

    def _stamp(self) -> str | None:
        return file_stamp(self.name, self.revision)

    def _folders_dtype(self) -> str:
        """Return the dtype that `auto` has meant in this folder, or `auto` if it is undecided.

        Earlier releases defaulted to float32, and did not note that choice.
        """
        if chosen := self._folder.read("dtypes", self._dtype_key):
            return chosen["dtype"]
        note = note_key(self._noted_name, "float32", self._loading["quantization"])
        return "float32" if self._folder.read("models", note) else "auto"

    def _settle_dtype(self, dtype: str) -> None:
        if self.dtype == "auto":
            self.dtype = dtype
            if dtype != "float32":
                with suppress(StorageError):
                    self._folder.write("dtypes", self._dtype_key, {"dtype": dtype})

    @property
    def key(self) -> str:
        if self.known_key() is None and self._bridge is None:
            self._load()
        elif self._key is None:
            self.refresh()
        assert self._key is not None
        return self._key

    def known_key(self) -> str | None:
        """Return the model's key, or None if finding it would need the model."""
        if self._key is None and self._bridge is None and self.dtype != "auto":
            note = self._folder.read("models", self._note_key)
            if note and self._stamp() in (None, note["stamp"]):
                self._key = note["key"]
                migrations.remember_files(self._folder, self.name, note)
        return self._key

    def refresh(self) -> None:
        """Refuse a model with hooks, and update the key if the user has edited the model.

        This is called before each request.
        """
        if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
            raise OptionError(
                "A Run cannot store results under autocast, because their keys would not record "
                "it. Turn autocast off, and give the Run a dtype instead."
            )
        if self._bridge is None or self._keys_by_stamp is None:
            return
        with lock_of(self._bridge):
            where = "`attach`" if is_attached(self._bridge) else foreign_hook(self._bridge)
            if where:
                raise OptionError(
                    f"The model has a hook ({where}), and a Run would store what it gives as the "
                    "plain model's result. Take it off, and pass your change in a Trial or Probe."
                )
            stamp = memory_stamp(self._bridge)
            if stamp not in self._keys_by_stamp:
                self._keys_by_stamp[stamp] = self._key_of(Fingerprint.of(self._bridge), None)
            self._key = self._keys_by_stamp[stamp]

    def lend(self) -> "TransformerBridge":
        """Return the model to code that might change it, and watch for changes from now on."""
        bridge = self.bridge
        if self._keys_by_stamp is None:
            self._keys_by_stamp = {memory_stamp(bridge): self.key}
        return bridge

    @property
    def loaded(self) -> bool:
        return self._bridge is not None

    def unload(self) -> None:
        """Let go of a model that was loaded by name."""
        self._bridge = None

    @property
    def bridge(self) -> "TransformerBridge":
        return self._load() if self._bridge is None else self._bridge

    def _load(self) -> "TransformerBridge":
        self.check_shape(*load_shape(self.name, self.revision)[:2])
        bridge = load_model(self.name, **self.loading)
        self._settle_dtype(dtype_name(model_dtype(bridge)))
        note = self._folder.read("models", self._note_key)
        stamp = self._stamp()
        if note and stamp and note["stamp"] == stamp and "content" in note:
            self._settle(note["key"])
        else:
            self._identify(Fingerprint.of(bridge), stamp)
        self._bridge = bridge
        return bridge

    def fingerprint(self) -> tuple[Fingerprint, str | None, str]:
        """Load the model, and return the arguments for `admits` on another machine."""
        return Fingerprint.of(self.bridge), self._stamp(), self.dtype

    def admits(self, fingerprint: Fingerprint, stamp: str | None, dtype: str) -> bool:
        """Tell whether another machine's model is this run's. If the run has none yet, adopt it."""
        if self.dtype == "auto" and dtype != "float32":
            say(f"A worker has loaded {self.name} in {dtype}, its checkpoint's dtype.")
        self._settle_dtype(dtype)
        if self.known_key() is None:
            self._identify(fingerprint, stamp)
        return self._key == self._key_of(fingerprint, stamp)

    def _identify(self, fingerprint: Fingerprint, stamp: str | None) -> None:
        key = self._key_of(fingerprint, stamp)
        note = {"name": self.name, "stamp": stamp, "key": key, "content": fingerprint.content}
        note["revision"] = self.revision  # for `open_run`
        with suppress(StorageError):  # a read-only folder can still be read
            self._folder.write("models", self._note_key, note)
        self._settle(key)

    def _settle(self, key: str) -> None:
        if self._key not in (None, key):
            raise ModelError(
                f"{self.name} has changed since this folder's results were stored. Run the "
                "command again to compute them for the model as it is now."
            )
        self._key = key

    def _key_of(self, fingerprint: Fingerprint, stamp: str | None) -> str:
        content, _ = fingerprint
        note = (self._folder.read("models", self._note_key) or {}) if stamp else {}
        if note.get("content") == content:
            return note["key"]
        return migrations.model_key(self._folder, self.name, fingerprint, stamp, note)


def note_key(name: str, dtype: str, quantization: str | None) -> str:
    if quantization:
        return digest(name, dtype_name(dtype), quantization)[:32]
    return digest(name, dtype_name(dtype))[:32]
