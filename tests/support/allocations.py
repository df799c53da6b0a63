"""Peak memory without a GPU, from the lives of tensors' storages."""

import weakref

import torch

from quantlib._compat.dispatch import DispatchMode, tree_leaves


class Allocations(DispatchMode):
    """A mode whose `peak` is the most bytes that were live at once, besides those of the `given` tensors."""

    def __init__(self, *given):
        super().__init__()
        self.peak, self._live = 0, weakref.WeakKeyDictionary({t.untyped_storage(): 0 for t in given})

    def note(self, result):
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self._live.setdefault(tensor.untyped_storage(), tensor.untyped_storage().nbytes())
        self.peak = max(self.peak, sum(self._live.values()))
        return result

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return self.note(func(*args, **(kwargs or {})))
