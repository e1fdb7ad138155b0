"""Estimating a job's work, and the time that it takes on a device, without loading weights."""

import functools
import statistics
import timeit
from dataclasses import dataclass
from typing import NamedTuple

import torch

from site_interp.data.task import Task
from site_interp.models.architecture import Sizes
from site_interp.models.linear_layers import fast_products
from site_interp.models.tokens import Prompter

_SAMPLE = 20
_BLOCK_SECONDS = 0.0008  # the overhead of one block's module calls, in one pass
_EFFICIENCY = 0.6  # the share of a large pass's time that its matrix products take
_ATTENTION_COST = 4  # the cost of a multiplication in attention, relative to one with a weight


class Effort(NamedTuple):
    """The amount of work in a job, in passes and in tokens."""

    passes: float = 0
    """The number of passes that must run one after another. Backward passes count too."""
    prefix: float = 0
    """The number of tokens for which only keys and values are computed."""
    read: float = 0
    """The number of tokens for which logits are computed. A token with gradients counts twice."""


@dataclass(frozen=True)
class Lengths:
    """A task's mean lengths in tokens, and the sizes of the model."""

    sizes: Sizes
    """The model's dimensions."""
    query: float
    """The mean length of a zero-shot prompt."""
    answer: float
    """The mean length of an answer, including the token that ends its line."""

    @classmethod
    def of(cls, task: Task, prompter: Prompter, sizes: Sizes) -> "Lengths":
        """Measure the lengths on the first 20 training examples and the first 20 test examples."""
        some = [*task.train[:_SAMPLE], *task.test[:_SAMPLE]]
        queries = [len(prompter.tokens(prompter.text(x))) for x, _ in some]
        answers = [len(prompter.tokens(y)) + 1 for _, y in some]
        return cls(sizes, statistics.fmean(queries or [1]), statistics.fmean(answers or [1]))

    def prompt(self, n_shots: int) -> float:
        """Return a prompt's cost in tokens, with that of attention, which grows with length."""
        length = self.query + n_shots * (self.query + self.answer)
        attention = _ATTENTION_COST * self.sizes.layers * self.sizes.d_heads * length
        return length * (1 + attention / self.sizes.block_weights)

    def training(self, steps: int, batch_size: int, validated: int, loss: str) -> Effort:
        """Return the effort of fitting an edit that acts at the last prompt token.

        `validated` is the number of validation items times the number of checkpoints.
        """
        targets = 1 if loss == "first_token" else self.answer
        examples = steps * batch_size
        return Effort(2 * steps, examples * self.prompt(0), (2 * examples + validated) * targets)


def seconds_of(effort: Effort, sizes: Sizes, device: torch.device, dtype: torch.dtype) -> float:
    one_row, each_row = _seconds_a_weight(device, dtype)
    everything = sizes.block_weights + sizes.unembedding_weights
    one_pass = sizes.layers * _BLOCK_SECONDS + everything * one_row
    products = effort.prefix * sizes.block_weights + effort.read * everything
    return (1 + effort.passes) * one_pass + products * each_row / _EFFICIENCY


@functools.cache
def _seconds_a_weight(device: torch.device, dtype: torch.dtype) -> tuple[float, float]:
    """Time a matrix product, and return two costs in seconds per weight.

    The first is the cost of a product with one row. The second is that of each row of a large
    product.
    """
    width = 4096 if device.type == "cpu" else 8192
    layer = torch.nn.Linear(width, width, bias=False, device="meta")
    weight = torch.full((width, width), 0.01, device=device, dtype=dtype)
    layer.weight = torch.nn.Parameter(weight, requires_grad=False)

    def seconds(rows: int) -> float:
        return min(timeit.repeat(lambda: layer(weight[:rows])[0, 0].item(), number=1, repeat=3))

    with fast_products(layer):
        rows = 128
        one, many = seconds(1), seconds(rows)
        if many < 0.01:  # these rows were too few to keep a fast device busy
            rows = 2048
            many = seconds(rows)
    return one / width**2, many / rows / width**2
