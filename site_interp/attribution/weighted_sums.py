"""The product `weights @ rows` and its gradients, for a few long rows and mostly zero weights.

A circuit has few edges, so each reader sums only a few sources. On a CPU, visiting just those is
several times as fast as a dense product.
"""

import warnings

import torch
from jaxtyping import Float
from torch import Tensor

from site_interp.models.linear_layers import matmul

Weights = Float[Tensor, "sum row"]
Rows = Float[Tensor, "row width"]
Sums = Float[Tensor, "sum width"]
_SPARSE = 0.25  # the share of nonzero weights up to which a sparse product is quicker

with warnings.catch_warnings():  # torch says once, at the first use, that this layout is in beta
    warnings.simplefilter("ignore")
    torch.ones(1, 1, device="cpu").to_sparse_csr()


def weighted_sums(weights: Weights, rows: Rows) -> Sums:
    return _sparse_sums(weights, rows) if _is_sparse(weights) else _dense(weights, rows)


def add_rows_gradient(total: Rows, weights: Weights, gradient: Sums) -> None:
    """Add the gradient of the rows to `total`, in place."""
    total.addmm_(weights.T.to_sparse() if _is_sparse(weights) else weights.T, gradient)


def weights_gradient(weights: Weights, rows: Rows, gradient: Sums) -> Weights:
    """Return the gradient of the weights. It may be left at zero where a weight is zero."""
    if not _is_sparse(weights):
        return _dense(rows, gradient.T).T
    return torch.sparse.sampled_addmm(weights.to_sparse_csr(), gradient, rows.T, beta=0).to_dense()


def _is_sparse(weights: Weights) -> bool:
    is_usual = weights.is_cpu and weights.dtype == torch.float32
    return is_usual and bool(0 < weights.count_nonzero() <= _SPARSE * weights.numel())


def _sparse_sums(weights: Weights, rows: Rows) -> Sums:
    sums, terms = weights.nonzero().T.contiguous()
    starts = torch.searchsorted(sums, torch.arange(len(weights)))
    return torch.nn.functional.embedding_bag(
        terms, rows, starts, mode="sum", per_sample_weights=weights[sums, terms]
    )


def _dense(a: Float[Tensor, "rows inner"], b: Float[Tensor, "inner columns"]) -> Tensor:
    """oneDNN first builds a kernel for each new shape, which a single sum would not repay."""
    return a @ b if 1 in (len(a), b.shape[1]) else matmul(a, b)
