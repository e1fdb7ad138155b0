"""Counting the traffic with a device, real or simulated."""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
COPIES = {aten.copy_, aten._to_copy, aten._copy_from}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_WAITS = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten._unique2, aten.masked_select}


class Traffic(TorchDispatchMode):
    """Counts `copies` from the CPU to a device, and `waits` for it."""

    def __init__(self):
        super().__init__()
        self.counts = Counter(copies=0, waits=0)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        kind = op.overloadpacket
        if kind in COPIES:
            source = args[1] if kind is aten.copy_ else args[0]
            self.counts["copies"] += source.is_cpu and not result.is_cpu
            self.counts["waits"] += result.is_cpu and not source.is_cpu
        elif kind is aten.lift_fresh:  # torch.tensor(..., device=...)
            self.counts["copies"] += not result.is_cpu
        elif kind in _WAITS:
            self.counts["waits"] += not args[0].is_cpu
        elif kind in INDEXING and not args[0].is_cpu:
            indices = [index for index in args[1] if index is not None]
            self.counts["copies"] += sum(index.is_cpu for index in indices)
            self.counts["waits"] += sum(i.dtype == torch.bool and not i.is_cpu for i in indices)
        return result
