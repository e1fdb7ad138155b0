"""A second device for machines that have none.

A tensor on `simulated` wraps a CPU tensor. It raises where CUDA would: on an operation that mixes
it with a CPU tensor, and on `.numpy()`. It raises where MPS would: on float64 and `index_copy`,
which has been wrong there. Importing this module registers the device for the whole process.
"""

import weakref
from functools import partial

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

from tests.traffic import COPIES, INDEXING

NAME = "simulated"
aten = torch.ops.aten


class Backend(_DummyBackendModule):
    free_bytes = 2 * 10**9
    _allocated = _peak = 0

    def mem_get_info(self, device=None):
        return self.free_bytes, self.free_bytes

    def get_rng_state(self, device):
        return torch.get_rng_state()

    def set_rng_state(self, state, device):
        torch.set_rng_state(state)

    def memory_allocated(self, device=None):
        return self._allocated

    memory_reserved = memory_allocated

    def max_memory_allocated(self, device=None):
        return self._peak

    def reset_peak_memory_stats(self, device=None):
        self._peak = self._allocated

    def count(self, storage):
        if not hasattr(storage, "counted"):
            storage.counted = weakref.finalize(storage, self._change, -storage.nbytes())
            self._change(storage.nbytes())

    def _change(self, size):
        self._allocated += size
        self._peak = max(self._peak, self._allocated)


class Remote(torch.Tensor):
    @staticmethod
    def __new__(cls, held):
        if held.dtype == torch.float64:
            raise TypeError(f"Cannot hold a float64 tensor on {NAME}.")
        remote = torch.Tensor._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=DEVICE
        )
        remote.held = held
        BACKEND.count(held.untyped_storage())
        return remote

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _run(op, *args, **(kwargs or {}))

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.held = other.held

    def tolist(self):
        return self.detach().cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"Cannot convert a {NAME} tensor to numpy. Use .cpu() first.")
        return self.detach().cpu().numpy()

    def __deepcopy__(self, memo):
        copied = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copied).update({k: v for k, v in vars(self).items() if k != "held"})
        return copied

    def __repr__(self):
        return f"Remote({self.held})"


def _run(op, *args, **kwargs):
    _refuse_mixed(op, args, kwargs)
    if op.overloadpacket in (aten.index_copy, aten.index_copy_):
        raise RuntimeError(f"{op} is not to be trusted on {NAME}.")
    stays = torch.device(kwargs.get("device") or DEVICE).type == NAME
    known = {id(x.held): x for x in tree_leaves((args, kwargs)) if isinstance(x, Remote)}
    plain, named = tree_map(lambda x: x.held if isinstance(x, Remote) else x, (args, kwargs))
    if op.overloadpacket is aten._copy_from:
        plain[1].copy_(plain[0])
        return args[1]
    if op.overloadpacket is aten.histc:  # which takes whole numbers only on a GPU
        return Remote(op(plain[0].float(), *plain[1:], **named).to(plain[0].dtype))
    result = op(*plain, **named | ({"device": torch.device("cpu")} if "device" in named else {}))
    if op.overloadpacket is aten.copy_:
        return args[0]

    def wrapped(x):
        if not (stays and torch.is_tensor(x)):
            return x
        return known[id(x)] if id(x) in known and op._schema.is_mutable else Remote(x)

    found = tree_map(wrapped, result)
    if torch.Tag.inplace_view in op.tags:
        return return_and_correct_aliasing(op, args, kwargs, found)
    return found


def _refuse_mixed(op, args, kwargs):
    """CUDA takes a CPU tensor only as a copy's other end, a single number, or indices."""
    if op.overloadpacket in COPIES:
        return
    indexes = op.overloadpacket in INDEXING and isinstance(args[0], Remote)
    tensors = tree_leaves(((args[0], args[2:]) if indexes else args, kwargs))
    changed = args[0] if op._schema.is_mutable else None
    for x in tensors:
        if torch.is_tensor(x) and not isinstance(x, Remote) and (x.ndim or x is changed):
            raise RuntimeError(f"Expected all tensors of {op} on one device: found {NAME} and cpu.")


BACKEND = Backend()
_setup_privateuseone_for_python_backend(NAME, BACKEND)
DEVICE = torch.device(NAME, 0)
_LIBRARY = torch.library.Library("aten", "IMPL")
for _packet in (aten.empty, aten.empty_strided, aten.arange, aten.eye, aten._copy_from):
    for _name in _packet.overloads():  # the operations that can start from no `Remote`
        if "out" not in _name and "names" not in _name:
            _op = getattr(_packet, _name)
            _LIBRARY.impl(_op, partial(_run, _op), "PrivateUse1")
