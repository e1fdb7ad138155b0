"""Greedy decoding of many prompts under many variants, each row only as far as it is needed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from transformer_lens.model_bridge import TransformerBridge

from site_interp.data.scoring import line_ended
from site_interp.engine.layout import Path
from site_interp.engine.memory import attempts
from site_interp.engine.stepping import Logits, step
from site_interp.engine.tree import PrefixTree, batches
from site_interp.engine.variants import Variants
from site_interp.errors import NonFiniteError
from site_interp.models.borrowing import hooked
from site_interp.models.tokens import Prompter, Tokens


@dataclass
class Row:
    """One prompt under one variant."""

    prompt: int
    variant: int
    path: Path
    tokens: list[int] = field(default_factory=list)
    text: str = ""


def line_is_complete(row: Row) -> bool:
    return line_ended(row.text)


@dataclass(frozen=True)
class Decoder:
    """Decodes until `enough(row)`, an end token or `max_new_tokens`."""

    model: TransformerBridge
    prompter: Prompter
    variants: Variants
    enough: Callable[[Row], bool]
    max_new_tokens: int
    token_budget: int

    def decode(self, prompts: Mapping[int, Tokens]) -> Iterator[list[Row]]:
        """Finished rows, a batch at a time and in no set order.

        If memory runs out, the prompts that are left go on under a lower budget.
        """
        left = dict(prompts)
        for attempt in attempts(self.model, self.token_budget):
            with attempt:
                for rows in replace(self, token_budget=attempt.budget)._batches(dict(left)):
                    for row in rows:
                        left.pop(row.prompt, None)
                    yield rows

    def _batches(self, prompts: Mapping[int, Tokens]) -> Iterator[list[Row]]:
        """Prompts get three quarters of the budget, and generated tokens the rest."""
        spare = max(self.token_budget // 4, self.max_new_tokens)
        budget, count = self.token_budget - spare, self.variants.count
        numbers, listed = list(prompts), list(prompts.values())
        if self.variants.scope == "all":
            start, groups = self._start_whole, _padded_batches(listed, budget)
        else:
            start, groups = self._start_shared, batches([p[:-1] for p in listed], budget, count)
        for group, size in groups:
            indices = [numbers[i] for i in group]
            most = len(indices) * count * self.max_new_tokens
            room = min(most, max(spare, self.token_budget - size))
            with PrefixTree(self.model, size + room, self.token_budget) as tree:
                rows, live = start(tree, prompts, indices)
                self._finish(tree, live)
            yield rows

    def _start_shared(
        self, tree: PrefixTree, prompts: Mapping[int, Tokens], indices: list[int]
    ) -> tuple[list[Row], list[Row]]:
        prefixes = tree.prefill([prompts[i][:-1] for i in indices])
        rows = [
            Row(i, variant, prefix)
            for i, prefix in zip(indices, prefixes, strict=True)
            for variant in range(self.variants.count)
        ]
        return rows, self._step(tree, rows, [prompts[r.prompt][-1] for r in rows], self.variants)

    def _start_whole(
        self, tree: PrefixTree, prompts: Mapping[int, Tokens], indices: list[int]
    ) -> tuple[list[Row], list[Row]]:
        """For an intervention that changes the prefix: each prompt is a right-padded row."""
        lengths = np.array([len(prompts[i]) for i in indices])
        width = int(lengths.max())
        padded = [prompts[i] + (0,) * (width - len(prompts[i])) for i in indices]
        paths, passes = tree.insert(padded, share=False)
        rows = [Row(i, 0, path[: len(prompts[i])]) for i, path in zip(indices, paths, strict=True)]
        live = []
        for one in passes:
            lanes = slice(one.layout.span.start // width, one.layout.span.stop // width)
            newest = lengths[lanes] - 1
            with hooked(self.model, self.variants.hooks(np.zeros_like(one.layout.cells), newest)):
                logits = one.logits(np.arange(len(newest)) * width + newest)
            live += self._take(rows[lanes], logits)
        return rows, live

    def _finish(self, tree: PrefixTree, rows: list[Row]) -> None:
        """Step all rows together while there is room; past that, a few at a time to their end."""
        variants = None if self.variants.scope == "last_prompt" else self.variants
        while rows:
            left = self.max_new_tokens - len(rows[0].tokens)
            tight = tree.room - len(rows) < max(left, self.token_budget // 8)
            if tight and len(rows) * left > tree.room:
                size = tree.room // left
                for start in range(0, len(rows), size):
                    with tree.scratch():
                        self._finish(tree, rows[start : start + size])
                return
            rows = self._step(tree, rows, [row.tokens[-1] for row in rows], variants)

    def _step(
        self, tree: PrefixTree, rows: list[Row], tokens: list[int], variants: Variants | None
    ) -> list[Row]:
        chosen = [row.variant for row in rows]
        paths, passes = step(tree, [row.path for row in rows], tokens, variants, chosen)
        for row, path in zip(rows, paths, strict=True):
            row.path = path
        return [row for span, logits in passes for row in self._take(rows[span], logits)]

    def _take(self, rows: list[Row], logits: Logits) -> list[Row]:
        """Give each row its next token, and return the rows that go on."""
        best = logits.max(dim=-1)
        if not best.values.isfinite().all():
            raise NonFiniteError("The model's logits are NaN or infinite. Try dtype float32.")
        live = []
        for row, token in zip(rows, best.indices.tolist(), strict=True):
            if token in self.prompter.end_tokens:
                continue
            row.tokens.append(token)
            row.text = self.prompter.decode(row.tokens)
            if len(row.tokens) < self.max_new_tokens and not self.enough(row):
                live.append(row)
        return live


def _padded_batches(prompts: Sequence[Tokens], budget: int) -> Iterator[tuple[list[int], int]]:
    """Indices in groups of like length, each with its size once padded."""
    order = sorted(range(len(prompts)), key=lambda i: -len(prompts[i]))
    start = 0
    while start < len(order):
        longest = len(prompts[order[start]])
        group = order[start : start + max(1, budget // longest)]
        yield group, len(group) * longest
        start += len(group)
