"""Loading a model as a TransformerLens bridge, and explaining the cause when loading fails.

A model's files are in one checkpoint, or in an adapter and the base model that the adapter names.
The configuration is read first, so that an unsupported model is refused before its weights
download.
"""

import copy
import json
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformer_lens.factories.architecture_adapter_factory import SUPPORTED_ARCHITECTURES
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.model_bridge.sources import build_bridge_from_module
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
)
from transformers.utils import cached_file, find_adapter_config_file, is_peft_available
from transformers.utils.logging import set_tqdm_hook

from site_interp.errors import (
    MEMORY_ADVICE,
    ModelError,
    OptionError,
    OutOfMemoryError,
    SiteError,
    ran_out_of_memory,
)
from site_interp.files import PathLike, require_path
from site_interp.hub import advice, first_line
from site_interp.models.architecture import execution_device, head_shape
from site_interp.models.bridges import check_adapters, prepare, require_bridge
from site_interp.models.placement import DeviceMap, MaxMemory, dtype_name, placement
from site_interp.models.tokens import Vocabulary, remember_tokenizer
from site_interp.models.transient_weights import recompute_transient_weights
from site_interp.progress import drawn_bar, say, shows_bars

SUPPORTED = "Use a model of a family such as Llama, Mistral, Qwen3, Gemma-3 or GPT-2."
_CURES = {
    "trust_remote_code": f"it needs code of its own, which is never run. {SUPPORTED}",
    "does not recognize this architecture": "transformers does not know its architecture. Upgrade "
    f"transformers and transformer-lens. {SUPPORTED}",
    "dispatched on the CPU or the disk": "in NF4 it must fit on the GPUs, or on the CPU alone. "
    "Give it more GPUs, or leave quantization off to offload it.",
}


@torch.inference_mode(False)  # weights made in inference mode would block gradients
def load_model(
    name: PathLike,
    *,
    revision: str | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype = "auto",
    device_map: DeviceMap | None = None,
    max_memory: MaxMemory | None = None,
    quantization: str | None = None,
) -> TransformerBridge:
    """Load a causal language model, and return it as a TransformerLens bridge with frozen weights.

        model = load_model("HuggingFaceTB/SmolLM2-135M")
        large = load_model(name, dtype="bfloat16", device_map="auto", quantization="nf4")

    Args:
        name: A Hugging Face name or a folder. If it holds a LoRA adapter, the adapter is applied to
            the model in the same folder, or else to the base model that the adapter names.
        revision: A branch, tag or commit on Hugging Face.
        device: The device for the whole model. The default is CUDA if there is a GPU, and otherwise
            the CPU.
        dtype: `float32`, `bfloat16`, `float16` or `auto`. On a CPU, `auto` is float32. On a GPU, it
            is float32 if the model then takes at most a quarter of the free memory. A larger or
            quantised model on a GPU keeps its checkpoint's dtype.
        device_map: An alternative to `device`, which spreads the model over GPUs, the CPU and disk,
            as in transformers.
        max_memory: The most memory that `device_map` may use on each device, as in transformers.
        quantization: `"nf4"` holds the blocks' weights in 4 bits.
    """
    require_path("A model", name)
    checkpoint = Checkpoint.of(name, revision)
    source = checkpoint.name
    placed = partial(placement, device, dtype, device_map, max_memory, quantization)
    placed()  # a wrong option should not wait for a download
    with explained(source), torch.random.fork_rng(devices=[]), _no_stray_bars():
        config = _config(checkpoint)
        options = placed(config)
        if dtype == "auto" and options["dtype"] != torch.float32:
            say(f"Loading {source} in {dtype_name(options['dtype'])}, its checkpoint's dtype.")
        if quantization and getattr(config, "quantization_config", None):
            raise ModelError(
                f"{source} is quantised already. Leave quantization off, or load the original."
            )
        config = config.get_text_config()
        has_experts = hasattr(config, "num_local_experts") or hasattr(config, "num_experts")
        if quantization and has_experts:
            from site_interp.models.experts import METHOD

            options["quantization_config"].quant_method = METHOD
        tokenizer = _tokenizer(checkpoint)
        module = _load_weights(checkpoint, options)
    recompute_transient_weights(module)
    model = to_bridge(module, tokenizer)
    check_adapters(model)
    return model


class Checkpoint(NamedTuple):
    """A Hugging Face name or a folder."""

    name: str
    revision: str | None = None

    @classmethod
    def of(cls, name: PathLike, revision: str | None) -> "Checkpoint":
        source = os.path.expanduser(name)
        if revision is not None and (not isinstance(revision, str) or os.path.isdir(source)):
            raise OptionError(
                "revision must be a string that names a branch, tag or commit of a model on "
                "Hugging Face. For a local folder, leave it out."
            )
        return cls(source, revision)

    def adapter_file(self) -> str | None:
        return find_adapter_config_file(self.name, revision=self.revision)

    def base(self) -> "Checkpoint":
        """Return the checkpoint that has the weights: this one, or else an adapter's base."""
        if Path(self.name, "config.json").is_file() or not (adapter := self.adapter_file()):
            return self
        return base_named_in(adapter)

    def of_tokenizer(self) -> "Checkpoint":
        """Return the checkpoint that holds the tokenizer. An adapter may have one of its own."""
        base = self.base()
        if base == self:
            return self
        lenient = {"revision": self.revision, "_raise_exceptions_for_missing_entries": False}
        return self if cached_file(self.name, "tokenizer_config.json", **lenient) else base


def _load_weights(checkpoint: Checkpoint, options: dict[str, Any]) -> Any:
    has_adapter = checkpoint.adapter_file() is not None
    if has_adapter and not is_peft_available():
        raise ModelError(f"{checkpoint.name} has an adapter, which needs peft: pip install peft.")
    base = checkpoint.base()
    # This folder holds offloaded weights that cannot be read straight from the checkpoint.
    spill = tempfile.TemporaryDirectory(prefix="site-interp-")
    beside_adapter = has_adapter and base == checkpoint
    module, report = AutoModelForCausalLM.from_pretrained(
        without_adapter(base.name, spill.name) if beside_adapter else base.name,
        revision=base.revision,
        output_loading_info=True,
        attn_implementation="eager",
        trust_remote_code=False,
        offload_folder=spill.name,
        **options,
    )
    weakref.finalize(module, spill.cleanup)
    _require_whole(base.name, report["missing_keys"])
    if has_adapter:
        report = module.load_adapter(
            checkpoint.name, adapter_kwargs={"revision": checkpoint.revision}
        )
        _require_whole(checkpoint.name, report.missing_keys)
        if any(w.is_meta for name, w in module.named_parameters() if ".base_layer." in name):
            raise ModelError(
                f"transformers cannot apply the adapter of {checkpoint.name} to offloaded weights. "
                "Merge it with peft's merge_and_unload(), save the result, and load that."
            )
        module.config.name_or_path = module.name_or_path = checkpoint.name
    return module


@contextmanager
def _no_stray_bars() -> Iterator[None]:
    """Show transformers' loading bar only where this package would show a bar of its own.

    Otherwise, transformers draws the bar in log files too, and on top of a study's bar.
    """

    def bar(theirs: Any, args: Any, options: dict[str, Any]) -> Any:
        if shows_bars():
            return drawn_bar(*args, **options)
        return theirs(*args, **options | {"disable": True})

    before = set_tqdm_hook(bar)
    try:
        yield
    finally:
        set_tqdm_hook(before)


def _require_whole(source: str, missing: Iterable[str]) -> None:
    """Refuse a checkpoint that lacks weights, which transformers would fill in at random."""
    if names := sorted(missing):
        raise ModelError(
            f"{source} lacks {len(names)} of its model's weights, such as {names[0]}, which "
            "would be random. Save the whole causal language model."
        )


def load_vocabulary(model: Any, revision: str | None = None) -> Vocabulary | TransformerBridge:
    """Return the tokenizer and configuration that a `Prompter` needs, without loading weights.

    A bridge or a `Vocabulary` already has both, and is returned as it is.
    """
    if isinstance(model, Vocabulary):
        return model
    if not isinstance(model, str | os.PathLike):
        require_bridge(model)
        return model
    checkpoint = Checkpoint.of(model, revision)
    with explained(checkpoint.name):
        config = _config(checkpoint)
        tokenizer = _tokenizer(checkpoint)
    return Vocabulary.of(tokenizer, tokenizer, config, config)


def load_shape(name: PathLike, revision: str | None = None) -> tuple[int, int, int]:
    """Return a model's (layers, heads, d_head), without loading its weights."""
    return head_shape(load_config(name, revision))


def load_config(name: PathLike, revision: str | None = None) -> Any:
    checkpoint = Checkpoint.of(name, revision)
    with explained(checkpoint.name):
        return _config(checkpoint)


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
    except (ValueError, RuntimeError) as error:
        if ran_out_of_memory(error):
            raise OutOfMemoryError(f"{name} does not fit in memory. {MEMORY_ADVICE}") from error
        raise ModelError(
            f"TransformerLens cannot wrap {name} ({type(module).__name__}): "
            f"{first_line(error)[:200]} {SUPPORTED}"
        ) from error
    for weight in module.parameters():  # GPT-2's q, k and v are slices, which multiply slowly
        if type(weight) is torch.nn.Parameter and not weight.is_contiguous():
            weight.data = weight.data.contiguous()
    if len(getattr(module, "hf_device_map", ())) > 1 and hasattr(model, "ln_final"):
        place = execution_device(model.ln_final)  # the bridge may compute it past accelerate's hook
        model.ln_final.register_forward_pre_hook(lambda _, args: (args[0].to(place), *args[1:]))
    remember_tokenizer(model, tokenizer)
    prepare(model)
    model.eval()
    for parameter in (*model.parameters(), *module.parameters()):
        parameter.requires_grad_(False)
    return model


def _tokenizer(checkpoint: Checkpoint) -> Any:
    name, revision = checkpoint.of_tokenizer()
    return AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)


def _config(checkpoint: Checkpoint) -> Any:
    """Read a checkpoint's configuration, and refuse a model that is not supported."""
    source, revision = checkpoint.base()
    with explained(source):  # if an adapter's base fails to load, the error names the base
        config = AutoConfig.from_pretrained(source, revision=revision, trust_remote_code=False)
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ModelError(
            f"{source} is a {config.model_type} model, which is no causal language model. "
            f"{SUPPORTED}"
        )
    kind = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__
    if kind not in SUPPORTED_ARCHITECTURES:
        raise ModelError(f"TransformerLens does not support {source} ({kind}). {SUPPORTED}")
    return config


def base_named_in(adapter_file: PathLike) -> Checkpoint:
    config = json.loads(Path(adapter_file).read_bytes())
    return Checkpoint(config["base_model_name_or_path"], config.get("revision"))


def without_adapter(folder: str, scratch: str) -> str:
    """Return a new folder, inside `scratch`, with links to all files but the adapter's.

    If transformers finds an adapter in a folder, it reports the adapter's missing weights and not
    the model's.
    """
    view = Path(scratch, "checkpoint")
    view.mkdir()
    for file in Path(folder).resolve().iterdir():
        if not file.name.startswith("adapter_"):
            (view / file.name).symlink_to(file)
    return str(view)


@contextmanager
def explained(source: str) -> Iterator[None]:
    try:
        yield
    except SiteError:
        raise
    except Exception as error:  # the hub, safetensors and transformers each raise their own kinds
        if ran_out_of_memory(error):
            raise OutOfMemoryError(f"{source} does not fit in memory. {MEMORY_ADVICE}") from error
        known = next((cure for sign, cure in _CURES.items() if sign in str(error)), None)
        other = (
            f"{first_line(error)} Give a Hugging Face name, or a folder with a causal language "
            "model and its tokenizer."
        )
        cause = known or advice(source, error) or other
        raise ModelError(f"Cannot load the model {source!r}: {cause}") from error
