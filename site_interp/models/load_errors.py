"""Saying why a model did not load, and what to do about it."""

from collections.abc import Iterator
from contextlib import contextmanager

from site_interp.errors import (
    MEMORY_ADVICE,
    ModelError,
    OutOfMemoryError,
    SiteError,
    ran_out_of_memory,
)
from site_interp.hub import advice, first_line

SUPPORTED = "Use a model of a family such as Llama, Mistral, Qwen3, Gemma-3 or GPT-2."
_CURES = {
    "trust_remote_code": f"it needs code of its own, which is never run. {SUPPORTED}",
    "does not recognize this architecture": "transformers does not know its architecture. Upgrade "
    f"transformers and transformer-lens. {SUPPORTED}",
    "dispatched on the CPU or the disk": "in NF4 it must fit on the GPUs, or on the CPU alone. "
    "Give it more GPUs, or leave quantization off to offload it.",
}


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
