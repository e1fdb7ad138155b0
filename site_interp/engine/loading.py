"""Loading a model as a TransformerLens bridge."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.model_bridge.sources import build_bridge_from_module
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from site_interp.engine.state import require_bridge
from site_interp.engine.tokens import Vocabulary, remember_tokenizer
from site_interp.errors import ModelError, OptionError
from site_interp.files import PathLike

_DTYPES = {
    "float32": torch.float32,
    "fp32": torch.float32,
    "bfloat16": torch.bfloat16,
    "bf16": torch.bfloat16,
}


def load_model(
    name: PathLike,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype = "float32",
) -> TransformerBridge:
    """A frozen bridge from a Hugging Face name or a folder.

        model = load_model("HuggingFaceTB/SmolLM2-135M")

    `device` defaults to CUDA, then MPS, then the CPU. `dtype` is float32 or bfloat16.
    """
    source = os.path.expanduser(name)
    place, precision = _device(device), to_dtype(dtype)
    with _loading(source), torch.random.fork_rng(devices=[]):
        module = AutoModelForCausalLM.from_pretrained(
            source, dtype=precision, attn_implementation="eager"
        )
        tokenizer = AutoTokenizer.from_pretrained(source)
    return to_bridge(module.to(place), tokenizer)


def load_vocabulary(model: Any) -> Vocabulary | TransformerBridge:
    """What a `Prompter` needs: of a name or folder, all but the weights. A bridge has it."""
    if isinstance(model, Vocabulary):
        return model
    if not isinstance(model, str | os.PathLike):
        require_bridge(model)
        return model
    source = os.path.expanduser(model)
    with _loading(source):
        config, tokenizer = (
            AutoConfig.from_pretrained(source),
            AutoTokenizer.from_pretrained(source),
        )
    return Vocabulary.of(tokenizer, tokenizer, config, config)


@contextmanager
def _loading(source: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub, safetensors and transformers each raise their own kinds
        raise ModelError(
            f"Cannot load the model {source!r}: {_first_line(error)} Give a Hugging Face name, or "
            "a folder with a causal language model and its tokenizer."
        ) from error


def to_bridge(module: Any, tokenizer: Any) -> TransformerBridge:
    """Wrap a transformers model, in place.

    `boot_transformers` is avoided, because on a multimodal checkpoint it can install packages.
    """
    name = module.config.name_or_path or type(module).__name__
    try:
        with torch.random.fork_rng(devices=[]):
            model = build_bridge_from_module(
                module,
                type(module).__name__,
                hf_config=copy.deepcopy(module.config),
                tokenizer=copy.deepcopy(tokenizer),
                model_name=name,
            )
    except ValueError as error:
        raise ModelError(
            f"TransformerLens cannot wrap {name} ({type(module).__name__}): "
            f"{_first_line(error)[:200]}"
        ) from error
    remember_tokenizer(model, tokenizer)
    model.eval()
    for parameter in (*model.parameters(), *module.parameters()):
        parameter.requires_grad_(False)
    return model


def to_dtype(dtype: str | torch.dtype) -> torch.dtype:
    found = _DTYPES.get(str(dtype).removeprefix("torch."))
    if found is None:
        raise OptionError(f"dtype must be float32 or bfloat16, not {dtype!r}.")
    return found


def _device(device: str | torch.device | None) -> torch.device:
    present = {
        "cuda": torch.cuda.device_count(),
        "mps": int(torch.backends.mps.is_available()),
        "cpu": 1,
    }
    usable = [kind for kind, count in present.items() if count]
    try:
        chosen = torch.device(usable[0] if device is None else device)
    except RuntimeError:
        raise OptionError(f"device must be cpu, cuda, cuda:N or mps, not {device!r}.") from None
    if (chosen.index or 0) >= present.get(chosen.type, 0):
        raise OptionError(f"This machine has no device {chosen}; it has {', '.join(usable)}.")
    return chosen


def _first_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0]
