"""Where a fit's time goes, for the benchmark."""

import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

from site_interp.engine import lockstep, optimize
from site_interp.methods import site
from site_interp.models.linear_layers import fast_products
from site_interp.models.packing import packed_weights

STAGES = {
    "embeddings": (site, "task_embeddings"),
    "steps": (optimize._Descent, "step"),
    "validation": (lockstep, "_validation_losses"),
}


def timed(job):
    start = time.perf_counter()
    result = job()
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter() - start, result


@contextmanager
def stages():
    """Yields the seconds by stage. The `rest` is mostly the training prompts' prefixes."""
    seconds = Counter()

    def timing(name, function):
        def call(*args):
            spent, result = timed(lambda: function(*args))
            seconds[name] += spent
            return result

        return call

    with ExitStack() as stack:
        for stage, (owner, name) in STAGES.items():
            stack.enter_context(mock.patch.object(owner, name, timing(stage, getattr(owner, name))))
        start = time.perf_counter()
        yield seconds
        seconds["rest"] = time.perf_counter() - start - seconds.total()


def products_alone(module, rows, steps=400):
    """The time of the steps' products with the weights, forward and backward, and nothing else."""
    layers = [layer for layer in module.modules() if type(layer) is torch.nn.Linear]
    inputs = [
        layer.weight.new_ones(1, rows, layer.in_features).requires_grad_() for layer in layers
    ]

    def step():
        outputs = [layer(x) for layer, x in zip(layers, inputs, strict=True)]
        torch.autograd.grad(outputs, inputs, outputs)

    with fast_products(module), packed_weights(module, in_half=True):
        return steps * sorted(timed(step)[0] for _ in range(11))[5]
