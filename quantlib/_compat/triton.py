"""Triton's compiled kernels, called without `kernel[grid]`. Only for the releases in `target.TRITON_RELEASES`."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache, lru_cache, partial
from types import FunctionType
from typing import Any


def run_binary(binary: Any, programs: int, stream: int, *arguments: Any) -> None:
    # The three Nones are the metadata and hooks of Triton's own profiler.
    binary.run(programs, 1, 1, stream, binary.function, binary.packed_metadata, None, None, None, *arguments)


def binary_key(kernel: Any, tensors: Sequence[Any], descriptors: Sequence[Any], scalars: Sequence[Any]) -> Hashable:
    """What is equal only for calls that take one binary, if their pointers are aligned and their options the same."""
    loose = _unspecialized(kernel)
    numbered = enumerate(scalars, len(descriptors) + len(tensors))
    return (
        *[described and (described.base.dtype, *described.block_shape) for described in descriptors],
        *[None if tensor is None else tensor.dtype for tensor in tensors],
        *[int if type(v) is int and index in loose and 0 <= v < 2**31 else (type(v), v) for index, v in numbered],
    )


@cache
def _unspecialized(kernel: Any) -> frozenset[int]:
    """The places of the arguments whose values the compiler does not see. The interpreter's kernels have none."""
    return frozenset(
        param.num for param in getattr(kernel, "params", ()) if param.do_not_specialize and not param.is_constexpr
    )


# From layer to layer, scratch buffers get the same few addresses.
_keep_few = lru_cache(maxsize=4)
# Those whose C launcher `direct_launcher` has run on a GPU.
DIRECT_RELEASES = ((3, 6), (3, 9))


def direct_launcher(binary: Any, programs: int) -> Callable[[int, list[Any]], Callable[[], object]] | None:
    """A function that binds the binary's C launcher to a stream and the kernel's arguments; or None if it needs more.

    `binary.run` encodes each descriptor on each launch. This one takes what `descriptor_encoder` gives in its place.
    """
    run = binary.run
    if run.global_scratch_size or run.profile_scratch_size or getattr(run, "gsan_enabled", False):
        return None
    launch = run.launch
    if isinstance(launch, FunctionType):  # It wraps the C function, to encode descriptors.
        launch = launch.__closure__[launch.__code__.co_freevars.index("launcher")].cell_contents  # type: ignore[index]
    kernel, metadata = (binary.function, run.launch_cooperative_grid, run.launch_pdl), binary.packed_metadata
    # The Nones are two scratch buffers, and the metadata and hooks of Triton's own profiler.
    if hasattr(run, "kernel_signature"):
        head = *kernel, metadata, None, None, None, None, None, run.arg_annotations, run.kernel_signature
        return lambda stream, arguments: partial(launch, programs, 1, 1, stream, *head, tuple(arguments))
    before = *kernel, None, None, metadata, None, None, None
    return lambda stream, arguments: partial(launch, programs, 1, 1, stream, *before, *arguments)


@cache
def _tma_encoding() -> tuple[Any, Any]:
    from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST  # Triton may be absent.
    from triton.runtime import driver

    utils = driver.active.utils
    return getattr(utils, "fill_tma_descriptor_tiled", None) or utils.fill_tma_descriptor, TMA_DTYPE_DEVICE_TO_HOST


def descriptor_encoder(binary: Any, index: int, descriptor: Any) -> Callable[[int], Any]:
    """A function from an address to the TMA map of the binary's descriptor number `index`, if its tensor lay there.

    Among the C launcher's arguments, the map is followed by the descriptor's shape and strides.
    """
    (fill, dtypes), meta = _tma_encoding(), binary.metadata.tensordesc_meta[index]
    box = meta["swizzle"], meta["elem_size"], dtypes[meta["elem_type"]], meta["block_size"]
    rest = *box, descriptor.shape, descriptor.strides, 0  # The 0 pads with zeros.
    return _keep_few(lambda address: fill(address, *rest))
