"""Counts what a GPU would launch for work that runs on the `meta` device.

A Triton launch is one launch. A torch operation is as many as its CUDA implementation makes, which is none
for a view or an allocation. cuBLAS may add a second kernel to a product, and that is not counted.
"""

import contextlib
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.standins.launches import compiled_for, diverted

_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
# These copy or fill their result, and then write into it.
_TWO = {"constant_pad_nd", "index_add", "index_copy", "index_fill", "index_put", "masked_fill", "scatter"}
# These read no more of their first operand than they return, or write no more of it than they are given.
_PARTIAL = {"embedding", "gather", "index", "index_select", "index_copy_", "index_put_", "scatter_"}
# Up to this length, one thread block sorts a row.
_SHORT_ROW = 4096


class Launch(NamedTuple):
    name: str
    # The bytes of its operands, without the weights and the cache. An operand counts in full, and once.
    moved: int = 0
    # Triton's compiled kernel, if the count was asked to compile.
    compiled: object = None


class _Operations(TorchDispatchMode):
    def __init__(self, launches, arena):
        super().__init__()
        self._launches, self._arena = launches, None if arena is None else arena.untyped_storage()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        # In inference mode, operations such as `reshape` and `linear` arrive whole.
        if operation.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            with self:
                return operation._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        result, name = operation(*args, **kwargs), operation.overloadpacket.__name__
        is_view = operation.is_view or torch.Tag.inplace_view in operation.tags
        is_transfer = name in ("_to_copy", "copy_") and any(x.is_cpu for x in _tensors((args, result)))
        if (
            is_view
            or is_transfer
            or name in _FREE
            or not any(x.is_meta and x.numel() for x in _tensors(result))
        ):
            return result
        operands = (args[1:], kwargs, result) if name in _PARTIAL else (args, kwargs, result)
        if name in _PARTIAL and name.endswith("_"):
            operands = args[1:]
        self._launches.append(Launch(name, self.moved(operands)))
        self._launches += [Launch(name)] * (_launches_of(name, args, kwargs) - 1)
        return result

    def moved(self, operands):
        own = (x for x in _tensors(operands) if x.is_meta and x.untyped_storage() is not self._arena)
        return sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in own)


def _tensors(operands):
    return [x for x in tree_leaves(operands) if isinstance(x, torch.Tensor)]


def _launches_of(name, args, kwargs):
    """The counts for a sort and for top-k follow torch's radix passes, and are estimates."""
    if name in ("sort", "topk"):
        long, passes = args[0].shape[-1] > _SHORT_ROW, args[0].itemsize
        if name == "sort":
            return 5 + passes if long else 3
        is_sorted = args[4] if len(args) > 4 else kwargs.get("sorted", True)
        return (4 + 2 * passes if long else 1) + is_sorted
    if name == "cumsum":
        return 2 if args[0].numel() == args[0].shape[args[1]] else 1
    return 2 if name in _TWO else 1


@contextlib.contextmanager
def counted(arena=None, *, capability=90, compiling=False):
    """Yields the list of launches so far. Copies between the host and the device are not among them.

    `arena` is the memory of the weights and the cache, whose bytes depend on what a kernel chooses to read.
    """
    launches = []
    operations = _Operations(launches, arena)

    def launch(kernel, grid, arguments, options):
        compiled = kernel.run(*arguments, grid=grid, warmup=True, **options) if compiling else None
        launches.append(Launch(kernel.__name__, operations.moved((arguments, options)), compiled))

    with compiled_for(capability), diverted(launch), operations:
        yield launches
