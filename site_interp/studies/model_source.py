"""A run's model: known by its content, and loaded only when there is work for it.

Results are keyed by a digest of the model's weights, configuration, tokenizer and dtype. That
digest needs the model, so the folder notes it beside a cheap stamp of the model's files. While the
stamp is unchanged, or the files are not on this machine, the note stands in for the model.
"""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from huggingface_hub import try_to_load_from_cache

from site_interp.data.templates import Template
from site_interp.engine.loading import load_model
from site_interp.engine.placement import to_dtype
from site_interp.engine.state import require_bridge
from site_interp.engine.tokens import Prompter
from site_interp.errors import ModelError
from site_interp.files import digest, to_path
from site_interp.interventions.offloaded import weights
from site_interp.interventions.tensor_file import tensor_digest
from site_interp.studies.folder import Folder

if TYPE_CHECKING:
    from transformer_lens.model_bridge import TransformerBridge

# What says where a model came from or how it is run, and not what it computes.
_INCIDENTAL = {"transformers_version", "output_attentions", "use_cache", "pad_token_id", "dtype"}


class ModelSource:
    def __init__(self, folder: Folder, model: Any, loading: dict[str, Any]) -> None:
        """`loading` holds the options of `load_model`."""
        self._folder, self._loading = folder, loading
        self._key: str | None = None
        named = isinstance(model, str | os.PathLike)
        self._bridge = None if named else model
        if not named:
            require_bridge(model)
        self.name: str = os.fspath(model) if named else model.cfg.model_name
        self._note = note_key(self.name, loading["dtype"], loading["quantization"])

    @property
    def key(self) -> str:
        if key := self.known_key():
            return key
        bridge = self.bridge  # loading it sets the key
        self._key = self._key or _content_digest(bridge)
        return self._key

    def known_key(self) -> str | None:
        """The key, if it can be had without the model."""
        if self._key is None and self._bridge is None:
            note = self._folder.read("models", self._note)
            if note and _stamp(self.name) in (None, note["stamp"]):
                self._key = note["key"]
        return self._key

    def adopt(self, key: str) -> str:
        """Take the key that another process found, unless one is known. Returns the one in use."""
        self._key = self._key or key
        return self._key

    @property
    def loaded(self) -> bool:
        return self._bridge is not None

    def unload(self) -> None:
        """Let go of a model that was loaded by name."""
        self._bridge = None

    @property
    def bridge(self) -> "TransformerBridge":
        if self._bridge is None:
            bridge = load_model(self.name, **self._loading)
            key = _content_digest(bridge)
            note = {"name": self.name, "stamp": _stamp(self.name), "key": key}
            self._folder.write("models", self._note, note)
            if self._key not in (None, key):
                raise ModelError(
                    f"{self.name} has changed since this folder's results were stored. Run the "
                    "command again to compute them for the model as it is now."
                )
            self._bridge, self._key = bridge, key
        return self._bridge


def note_key(name: str, dtype: str, quantization: str | None) -> str:
    precision = str(to_dtype(dtype)).removeprefix("torch.")
    return digest(name, precision, *filter(None, [quantization]))[:32]


def _stamp(name: str) -> str | None:
    """Changes when the model's files do; None if they are not here."""
    folder = to_path(name)
    if folder.is_dir():
        files = [(file.name, file.stat()) for file in sorted(folder.iterdir()) if file.is_file()]
        return digest([(name, stat.st_size, stat.st_mtime_ns) for name, stat in files])
    try:
        config = try_to_load_from_cache(name, "config.json")
    except ValueError:
        return None
    return Path(config).parent.name if isinstance(config, str) else None  # the hub's commit


def _content_digest(model: "TransformerBridge") -> str:
    """Of up to 2,048 values from every weight, the configuration and the tokenizer."""
    module = model.original_model
    samples = set()
    for _, weight in weights(module):
        flat = weight.detach().flatten()
        sample = flat[:: len(flat) // 2048 + 1].to("cpu", torch.float32)
        samples.add(tensor_digest({str(weight.dtype): sample}))
    config = {
        name: repr(value)
        for name, value in module.config.get_text_config().to_diff_dict().items()
        if name not in _INCIDENTAL and not name.startswith("_")
    }
    prompter = Prompter(model, Template())
    probe = prompter.tokenizer.encode("Q: Über 12 cafés,  ok?\nA: x\n\n", add_special_tokens=False)
    tokens = [prompter.tokenizer.get_vocab(), probe, prompter.leading, sorted(prompter.end_tokens)]
    return digest(sorted(samples), config, tokens)
