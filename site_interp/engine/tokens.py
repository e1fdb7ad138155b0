"""From text to tokens and back, as the checkpoint's own tokenizer would have it.

A bridge's tokenizer always adds BOS and `to_tokens` truncates, so neither is used as it stands.
"""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoTokenizer

from site_interp.data.task import Example
from site_interp.data.templates import Template
from site_interp.errors import ContextError, ModelError, OptionError

Tokens = tuple[int, ...]
_REMEMBERED = "_site_interp_tokenizer"


def remember_tokenizer(model: TransformerBridge, tokenizer: Any) -> None:
    """Keep the tokenizer as it was before TransformerLens changed it."""
    vars(model)[_REMEMBERED] = (tokenizer, _leading_tokens(tokenizer))


class Prompter:
    """Writes and tokenizes one template's prompts for one model."""

    def __init__(self, model: TransformerBridge, template: Template) -> None:
        self.template = template
        self.tokenizer, self.leading = _tokenizer_of(model)
        if template.bos is not None:
            if template.bos and self.tokenizer.bos_token_id is None:
                raise OptionError("bos=True, but this tokenizer has no BOS token.")
            self.leading = (self.tokenizer.bos_token_id,) if template.bos else ()
        module = model.original_model
        config = module.config.get_text_config()
        self.context: int = getattr(config, "max_position_embeddings", None) or model.cfg.n_ctx
        ends = getattr(getattr(module, "generation_config", None), "eos_token_id", None)
        ends = [*(ends if isinstance(ends, list) else [ends]), self.tokenizer.eos_token_id]
        self.end_tokens = frozenset(ends) - {None}
        self._written: dict[str, str] = {}

    def text(self, query: str, demonstrations: Iterable[Example] = ()) -> str:
        return self.template.prompt(query, demonstrations, written=self.written)

    def encode(self, prompt: str, label: str, new_tokens: int = 1) -> Tokens:
        """A prompt's tokens, if the context has room for them and for `new_tokens` of answer."""
        tokens = self.leading + self._plain(prompt)
        if not tokens:
            raise OptionError(f"{label} is empty.")
        if len(tokens) + new_tokens - 1 > self.context:
            answer = f" and up to {new_tokens} for its answer" if new_tokens > 1 else ""
            raise ContextError(
                f"{label} has {len(tokens)} tokens{answer}, but the model's context holds "
                f"{self.context}. Use fewer shots or shorter inputs."
            )
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def written(self, answer: str) -> str:
        """An answer after the template's space, unless that space would be a token by itself."""
        if answer not in self._written:
            spaced = self.template.gap + answer.strip()
            first = self._continuation(self.template.query("a"), spaced)[:1]
            self._written[answer] = (
                spaced if self.tokenizer.decode(first).strip() else answer.strip()
            )
        return self._written[answer]

    def answer_tokens(self, example: Example) -> Tokens:
        """The tokens that should follow the example's zero-shot prompt."""
        return self._continuation(self.template.query(example.input), self.written(example.output))

    def _continuation(self, prompt: str, answer: str) -> Tokens:
        """The tokens of prompt + answer beyond the prompt's.

        Where the two merge (`:` and `(` into `:(`), the model still sees the prompt's own last
        token, so the answer is tokenized after some text that it does not merge with. Tokenizing
        it alone is the last resort, since SentencePiece would put a space before it.
        """
        for before in (prompt, "\n", "0"):
            head, whole = self._plain(before), self._plain(before + answer)
            if len(whole) > len(head) and whole[: len(head)] == head:
                return whole[len(head) :]
        return self._plain(answer)

    def _plain(self, text: str) -> Tokens:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _tokenizer_of(model: TransformerBridge) -> tuple[Any, Tokens]:
    """The tokenizer, and the special tokens that the checkpoint puts before a text."""
    if _REMEMBERED not in vars(model):
        tokenizer = model.tokenizer
        if tokenizer is None:
            raise ModelError("This bridge has no tokenizer; boot it with tokenizer=.")
        try:
            original = AutoTokenizer.from_pretrained(tokenizer.name_or_path)
        except (OSError, ValueError):
            original = tokenizer
            warnings.warn(
                "The bridge's tokenizer has no checkpoint to say whether prompts start with BOS, "
                "so the bridge decides. Template(..., bos=) overrides that.",
                stacklevel=2,
            )
        vars(model)[_REMEMBERED] = (tokenizer, _leading_tokens(original))
    return vars(model)[_REMEMBERED]


def _leading_tokens(tokenizer: Any) -> Tokens:
    plain, full = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    if not plain:
        raise ModelError("The tokenizer turns text into no tokens. Are its files missing?")
    return tuple(full[: full.index(plain[0])])
