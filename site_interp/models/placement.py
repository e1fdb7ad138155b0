"""Where a model's weights go, and in what precision, as options for transformers."""

import importlib.util
import json
from collections.abc import Mapping
from typing import Any

import torch
from accelerate.utils import convert_file_size_to_int
from transformers import BitsAndBytesConfig

from site_interp.errors import OptionError

DeviceMap = str | Mapping[str, int | str | torch.device]
MaxMemory = Mapping[int | str, int | str]

_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")
# The unembedding, and the fused projections, which TransformerLens has to cut apart.
_UNQUANTISED = ("lm_head", "embed_out", "c_attn", "query_key_value", "qkv_proj", "mlp.gate_up_proj")
_DTYPES = {
    "float32": torch.float32,
    "fp32": torch.float32,
    "bfloat16": torch.bfloat16,
    "bf16": torch.bfloat16,
}


def placement(
    device: str | torch.device | None,
    dtype: str | torch.dtype,
    device_map: DeviceMap | None,
    max_memory: MaxMemory | None,
    quantization: str | None,
) -> dict[str, Any]:
    """The checked options of `from_pretrained`. Weights go straight to their devices."""
    if device is not None and device_map is not None:
        raise OptionError("Give a device or a device_map, not both.")
    options: dict[str, Any] = {"dtype": to_dtype(dtype)}
    options["device_map"] = {"": _device(device)} if device_map is None else _map(device_map)
    if max_memory is not None:
        if options["device_map"] not in _STRATEGIES:
            raise OptionError("max_memory needs device_map auto, balanced or sequential.")
        options["max_memory"] = {_place(place): _size(size) for place, size in max_memory.items()}
    if quantization is not None:
        options["quantization_config"] = _nf4(quantization, options["dtype"])
    return options


def to_dtype(dtype: str | torch.dtype) -> torch.dtype:
    found = _DTYPES.get(str(dtype).removeprefix("torch."))
    if found is None:
        raise OptionError(f"dtype must be float32 or bfloat16, not {dtype!r}.")
    return found


def _device(device: str | int | torch.device | None) -> torch.device:
    present = {
        "cuda": torch.cuda.device_count(),
        "mps": int(torch.backends.mps.is_available()),
        "cpu": 1,
    }
    usable = [kind for kind, count in present.items() if count]
    name = usable[0] if device is None else f"cuda:{device}" if str(device).isdecimal() else device
    try:
        chosen = torch.device(name)
    except (RuntimeError, TypeError):
        raise OptionError(f"device must be cpu, cuda, cuda:N or mps, not {device!r}.") from None
    if (chosen.index or 0) >= present.get(chosen.type, 0):
        raise OptionError(f"This machine has no device {chosen}; it has {', '.join(usable)}.")
    return chosen


def _place(place: str | int | torch.device) -> str | int:
    """As accelerate names it: a GPU by its number."""
    if place == "disk":
        return "disk"
    device = _device(place)
    return (device.index or 0) if device.type == "cuda" else device.type


def _map(device_map: DeviceMap) -> str | dict[str, str | int]:
    if isinstance(device_map, str) and device_map in _STRATEGIES:
        return device_map
    if isinstance(device_map, str) and device_map.startswith(("cpu", "cuda", "mps")):
        return {"": _place(device_map)}
    try:
        places = dict(json.loads(device_map) if isinstance(device_map, str) else device_map)
    except (TypeError, ValueError):
        places = {}
    if not places:
        raise OptionError(
            f"device_map must be one of {', '.join(_STRATEGIES)}, or map modules to devices, as "
            f'{{"model": 0, "lm_head": "cpu"}} does; got {device_map!r}.'
        )
    return {name: _place(place) for name, place in places.items()}


def _size(size: int | str) -> int:
    try:
        return convert_file_size_to_int(int(size) if str(size).isdecimal() else size)
    except (ValueError, AttributeError):
        raise OptionError(f"max_memory takes sizes such as 70GiB, not {size!r}.") from None


def _nf4(quantization: str, dtype: torch.dtype) -> BitsAndBytesConfig:
    if quantization != "nf4":
        raise OptionError(f"quantization must be nf4 or None, not {quantization!r}.")
    if importlib.util.find_spec("bitsandbytes") is None:
        raise OptionError("NF4 needs bitsandbytes: pip install bitsandbytes, or the nf4 extra.")
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=list(_UNQUANTISED),
    )
