"""Runs real PyTorch code at any size, by skipping its floating-point arithmetic and counting what it holds.

Large results are allocated and never written, so they take address space and no memory. Work on integers,
such as masks and indices, is really done, so the code takes the paths that it would take.
"""

import weakref
from functools import cache
from unittest.mock import patch

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

_SMALL = 2**15  # results of up to this many numbers are zeros, since code may look at them
_REAL = {torch.ops.aten._local_scalar_dense.default, torch.ops.aten._unsafe_view.default}
_is_composite = cache(lambda func: func._can_decompose())


class DryRun(TorchDispatchMode):
    """`live` is the bytes of all tensors made under this mode that still exist, and `peak` its highest."""

    def __init__(self):
        super().__init__()
        self.live = self.peak = 0
        self._sizes = weakref.WeakKeyDictionary()
        self._shapes = {}

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled under this mode, and the guard against that is slow

    def __enter__(self):
        real = torch.UntypedStorage.resize_

        def resize(storage, size):  # how FSDP2 frees a layer's weights; it is no operator
            real(storage, size)
            self._count(storage)

        self._resizing = patch.object(torch.UntypedStorage, "resize_", resize)
        self._resizing.start()
        return super().__enter__()

    def __exit__(self, *error):
        self._resizing.stop()
        return super().__exit__(*error)

    def peak_of(self, work):
        self.peak = self.live
        work()
        return self.peak

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if DTensor in types:
            return NotImplemented  # it comes back as its local tensor
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):  # DTensor works out a shape
            return func(*args, **kwargs)
        if _is_composite(func):  # in inference mode, `linear` and its like arrive whole
            super().__enter__()
            try:
                return func.decompose(*args, **kwargs)
            finally:
                super().__exit__(None, None, None)
        if func.is_view or func in _REAL:
            return func(*args, **kwargs)
        leaves = _leaves([args, *kwargs.items()])
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        if any(tensor.is_meta for tensor in tensors) or kwargs.get("device") == torch.device("meta"):
            return self._counted(func(*args, **kwargs))
        skips = any(tensor.is_floating_point() and tensor.numel() > _SMALL for tensor in tensors)
        if func.namespace == "c10d":
            return func(*tree_map_only(torch.Tensor, _none_of, args) if skips else args, **kwargs)
        if func._schema.is_mutable:
            return (
                (kwargs.get("out", args[0]) if func._schema.returns else None)
                if skips
                else func(*args, **kwargs)
            )
        return self._counted(self._result(func, args, kwargs, leaves, tensors, skips))

    def _counted(self, result):
        for tensor in _leaves([result]):
            if torch.is_tensor(tensor) and not tensor.is_sparse and not tensor.is_meta:
                self._count(tensor.untyped_storage())
        return result

    def _result(self, func, args, kwargs, leaves, tensors, skips):
        floats = any(tensor.is_floating_point() for tensor in tensors)
        if func is torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors.default or (
            tensors and not floats
        ):
            return func(*args, **kwargs)
        key = (func, *map(_describe, leaves))
        if key not in self._shapes:
            meta_args, meta_kwargs = tree_map_only(torch.Tensor, _meta, (args, kwargs))
            self._shapes[key] = func(
                *meta_args, **meta_kwargs | ({"device": "meta"} if "device" in kwargs else {})
            )
        shapes = self._shapes[key]
        if not skips and all(leaf.numel() <= _SMALL for leaf in _leaves([shapes]) if torch.is_tensor(leaf)):
            return func(*args, **kwargs)
        return (
            _allocate(shapes) if torch.is_tensor(shapes) else tree_map_only(torch.Tensor, _allocate, shapes)
        )

    def _count(self, storage):
        if storage not in self._sizes:
            self._sizes[storage] = size = [0]
            weakref.finalize(storage, self._resize, size, 0)
        self._resize(self._sizes[storage], storage.nbytes())

    def _resize(self, size, to):
        self.live += to - size[0]
        self.peak = max(self.peak, self.live)
        size[0] = to


def _leaves(items):
    """Several times as fast as pytree's, which would take most of the time."""
    found = []
    for item in items:
        found += _leaves(item) if type(item) in (list, tuple) else [item]
    return found


def _describe(leaf):
    return (leaf.shape, leaf.stride(), leaf.dtype) if isinstance(leaf, torch.Tensor) else leaf


def _none_of(tensor):
    return tensor.new_empty(0)


def _meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _allocate(like):
    tensor = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype)
    return tensor if like.numel() > _SMALL and like.is_floating_point() else tensor.zero_()
