"""The loop behind every job: compute the shared prefixes, then advance many rows from them.

A variant is one of the edits that are compared, or the unedited model. A row is one prompt under
one variant. A step is a list of rows that are needed together, such as a batch of training examples
or all the items of a table. The prefixes of as many steps as the token budget holds are computed
ahead, in one tree. A step that is too large is split over several trees.

    for step in prefilled(model, steps):
        for tree, rows in step:
            for reading in advance(tree, rows):
                logits = reading.logits_under(variants)

"""

import bisect
from collections import defaultdict
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Float, Int
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from site_interp.edits.batch import EditBatch, TokenMap
from site_interp.edits.interventions import Intervention, changes_of, runs_alone
from site_interp.engine.passes import Path
from site_interp.engine.token_budget import current_budget
from site_interp.engine.tree import NO_PATH, Pass, PrefixTree, batches, tree_size
from site_interp.models.hook_points import NamedHook, hooked
from site_interp.models.tokens import Tokens

Logits = Float[Tensor, "token vocab"]


@dataclass(eq=False)
class Row:
    """One prompt under one variant. `item` is the prompt's number, and `variant` the variant's."""

    item: int
    variant: int
    prompt: Tokens
    given: Tokens = ()
    """The tokens after the prompt: those of an answer to be scored, or those generated so far."""
    shares_prefix: bool = True
    """Whether the row uses the shared prefix. It cannot if its variant edits all tokens."""
    path: Path = field(default_factory=NO_PATH.view)
    """The cache slots of the row's tokens that have been computed."""
    skipped: int = 0
    """The number of tokens, starting at the last prompt token, whose logits are not needed."""

    @property
    def prefix(self) -> Tokens:
        return self.prompt[:-1] if self.shares_prefix else ()

    @property
    def size(self) -> int:
        """The number of the row's tokens beyond the shared prefix."""
        return (1 if self.shares_prefix else len(self.prompt)) + len(self.given)


class Variants:
    """Edits that run in the same passes. Variant v is `edits[v]`, and None means no edit."""

    def __init__(self, model: TransformerBridge, edits: Mapping[int, Intervention | None]) -> None:
        self.numbers = list(edits)
        self.needs_rows = any(map(runs_alone, edits.values()))
        """Whether some hooks expect one sequence in each row of a pass."""
        self._shares = {v: edit is None or edit.scope != "all" for v, edit in edits.items()}
        self._batch = EditBatch([changes_of(edits.get(v)) for v in range(max(edits) + 1)], model)

    def shares_prefix(self, variant: int) -> bool:
        return self._shares[variant]

    def hooks(self, tokens: TokenMap) -> list[NamedHook]:
        return self._batch.hooks_for(tokens)


@dataclass(frozen=True)
class Reading:
    """One pass, and its tokens whose logits are read: last prompt tokens and later ones."""

    forward: Pass
    tokens: TokenMap
    cells: Int[np.ndarray, " read"]
    """The places in the flattened pass that are read."""
    rows: list[Row]
    """The row of each token that is read."""
    places: list[int]
    """The distance of each token that is read from its row's last prompt token."""

    @property
    def items(self) -> list[int]:
        return [row.item for row in self.rows]

    @property
    def variants(self) -> list[int]:
        return [row.variant for row in self.rows]

    def logits(self, *, rounded: bool = False) -> Logits:
        """Run the pass under the hooks that are on the model now, and return the logits."""
        return self.forward.logits(self.cells, rounded=rounded)

    def logits_under(self, variants: Variants, *, rounded: bool = False) -> Logits:
        with hooked(self.forward.tree.model, variants.hooks(self.tokens)):
            return self.logits(rounded=rounded)


Prefilled = Iterator[tuple[PrefixTree, list[Row]]]


def prefilled(
    model: TransformerBridge,
    steps: Sequence[list[Row]],
    new_tokens: int = 0,
    *,
    gradients: bool = False,
) -> Generator[Prefilled, None, None]:
    """Yield, for each step, an iterator over its rows and the trees that hold their prefixes.

    Exhaust each step's iterator before you ask for the next step. With `new_tokens`, a quarter of
    the token budget is kept for generated tokens. With `gradients`, half of the budget is left for
    the activations that a backward pass needs.
    """
    budget = current_budget() // (2 if gradients else 1)
    spare = max(budget // 4, new_tokens) if new_tokens else 0

    def on_one_tree(some: Sequence[list[Row]]) -> Prefilled:
        size = _size(some)
        room = min(new_tokens * max(map(len, some)), max(spare, budget - size))
        prefixes = list({row.prefix for rows in some for row in rows})
        with PrefixTree(model, size + room) as tree:
            paths = dict(zip(prefixes, tree.prefill(prefixes), strict=True))
            for rows in some:
                for row in rows:
                    row.path = paths[row.prefix]
                with tree.scratch():
                    yield tree, sorted(rows, key=lambda row: row.prefix)

    def on_several_trees(rows: list[Row]) -> Prefilled:
        sizes = [row.size for row in rows]
        for indices, _ in batches([row.prefix for row in rows], budget - spare, sizes):
            yield from on_one_tree([[rows[i] for i in indices]])

    while steps:
        # Take as many of the next steps as one tree holds.
        counts = range(1, len(steps) + 1)
        count = bisect.bisect_right(counts, budget - spare, key=lambda n: _size(steps[:n]))
        if count:
            for tree_and_rows in on_one_tree(steps[:count]):
                yield iter([tree_and_rows])
        else:
            yield on_several_trees(steps[0])
        steps = steps[max(count, 1) :]


def advance(
    tree: PrefixTree, rows: list[Row], *, needs_rows: bool = False, gradients: bool = False
) -> Iterator[Reading]:
    """Yield, in order, the passes that compute the rows' tokens which the tree does not hold yet.

    No pass is run here. A reading runs its pass when it is asked for its logits. The tokens of
    different rows are packed together, unless `needs_rows` asks for one row's tokens in each lane.
    """
    by_width: dict[int | None, list[tuple[Row, Tokens]]] = defaultdict(list)
    for row in rows:
        done = len(row.path)
        pending = row.prompt[done:] + row.given[max(0, done - len(row.prompt)) :]
        by_width[len(pending) if needs_rows else None].append((row, pending))
    for width, pairs in by_width.items():
        some, additions = zip(*pairs, strict=True)
        paths, passes = tree.extend(
            [row.path for row in some], additions, width=width, gradients=gradients
        )
        for row, path in zip(some, paths, strict=True):
            row.path = path
        owners = np.arange(len(some)).repeat(list(map(len, additions)))  # each new token's row
        variants = np.array([row.variant for row in some])
        ends = np.array([len(row.prompt) - 1 for row in some])
        skipped = np.array([row.skipped for row in some])
        for one in passes:
            layout = one.layout
            row_of_cell = owners[layout.cells]
            after = layout.positions - ends[row_of_cell]
            wanted = (after >= skipped[row_of_cell]).ravel()
            cells = wanted[: layout.count].nonzero()[0]
            read = [some[i] for i in row_of_cell.ravel()[cells]]
            tokens = TokenMap(variants[row_of_cell], after)
            yield Reading(one, tokens, cells, read, after.ravel()[cells].tolist())


def _size(steps: Sequence[list[Row]]) -> int:
    largest = max(sum(row.size for row in rows) for rows in steps)
    return tree_size(row.prefix for rows in steps for row in rows) + largest


def side_by_side(model: TransformerBridge, edits: Sequence[Intervention | None]) -> list[Variants]:
    """Group the edits: first all that can share passes, then each one that has its own hooks."""
    alone = {v: edit for v, edit in enumerate(edits) if runs_alone(edit)}
    together = {v: edit for v, edit in enumerate(edits) if v not in alone}
    groups = [together, *({v: edit} for v, edit in alone.items())]
    return [Variants(model, group) for group in groups if group]
