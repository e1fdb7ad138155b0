"""The command that shows what an injection file holds."""

import json
from dataclasses import dataclass
from typing import Any

from tyro.conf import Positional

import site_interp as si
from site_interp.settings.recipe import METHOD_NAMES

_CAUTION = (
    "The record is what the file's maker wrote, and the checksum finds only damage. An injection\n"
    "can hide behaviour that none of this shows: test it before you trust it."
)


@dataclass(frozen=True, kw_only=True)
class Inspect:
    """Show what an injection file holds. No model is loaded."""

    file: Positional[str]
    """An injection file, or with --repository its name there."""
    repository: str | None = None
    """A Hugging Face repository."""
    revision: str | None = None
    """Its branch, tag or commit."""

    def execute(self) -> int:
        from site_interp.edits.tensor_file import stored_version
        from site_interp.hub import located

        name = self.file if self.repository else None
        path = located(self.repository or self.file, name, self.revision)
        injection = si.Injection.load(path)
        about = f"format {stored_version(path)}, {path.stat().st_size:,} bytes, checksum correct"
        for label, value in ({"file": f"{self.file} ({about})"} | _facts(injection)).items():
            # A stranger's text must not move the cursor, or pass for another line.
            line = f"{label + ':':<17} {value}"
            print("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line))
        print(f"\n{_CAUTION}")
        return 0


def _facts(injection: "si.Injection") -> dict[str, Any]:
    embedding, heads, template = injection.embedding, injection.heads(), injection.template
    layers, count, d_head = embedding.shape
    onward = " and every later one" * (injection.scope != "last_prompt")
    facts: dict[str, Any] = {
        "method": METHOD_NAMES[injection.method],
        "changes": f"the last prompt token{onward}",
        "model": injection.identity.name if injection.identity else "not recorded",
        "shape": f"{layers} layers × {count} heads × {d_head}",
        "template": json.dumps(template.pair, ensure_ascii=False) + ", as chat" * template.chat,
        "instruction": template.instruction or "none",
        "bos": "as the tokenizer has it" if template.bos is None else template.bos,
        "largest mean": f"norm {embedding.norm(dim=-1).max():.3g}",
    }
    if isinstance(injection, si.FunctionVector):
        facts["vector"] = f"norm {injection.vector.norm():.3g}, added to block {injection.layer}"
    facts["heads"] = f"{len(heads)} of {layers * count} with α > 0.5: {' '.join(heads)}"
    facts["checkpoints"] = " ".join(map(str, injection.checkpoints)) or "none"
    facts["record"] = "" if injection.recipe else "none"
    return facts | {f"  {name}": value for name, value in injection.recipe.items()}
