"""Barriers, buffers and stores, for all the Gluon kernels."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier, tma


def _renamed(owner: Any, new: str, old: str) -> Any:
    return getattr(owner, new if hasattr(owner, new) else old)


# Gluon's names have changed since Triton 3.6.
barrier = _renamed(gl, "barrier", "thread_barrier")
async_load = _renamed(tma, "async_load", "async_copy_global_to_shared")
async_store = _renamed(tma, "async_store", "async_copy_shared_to_global")
copy_to_shared = _renamed(async_copy, "async_load", "async_copy_global_to_shared")
reinterpret = _renamed(gl.shared_memory_descriptor, "reinterpret", "_reinterpret")

ONE_WARP = gl.constexpr(gl.BlockedLayout([4], [32], [1], [0]))
# A few shuffles from a 64x128 MMA result, with four neighbours in each thread: 16-bit stores then fill whole sectors.
SECTORS = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [0, 16], [8, 0], [0, 32], [0, 64]],
        lane_bases=[[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[64, 128],
    )
)


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    """The kernel must use them. Triton gives unused ones' memory to a buffer, and the GPU later writes them back."""
    group = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(group.index(index), count=ARRIVALS)
    return group


@gluon.jit
def ring_slot(count: gl.tensor, SIZE: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The place in a ring of its use number `count`, and the phase in which that place's barriers then are."""
    count = gl.to_tensor(count).to(gl.uint32)
    return (count % SIZE).to(gl.int32), (count // SIZE % 2).to(gl.int32)


@gluon.jit
def arrive_at(name: gl.tensor, THREADS: gl.constexpr) -> None:
    """Arrive at a named barrier, which Gluon lacks. Triton takes the names up to 1 plus the number of workers."""
    gl.inline_asm_elementwise("bar.arrive $1, $2; // $0", "=r,r,n", [name, THREADS], gl.int32, False, 1)


@gluon.jit
def wait_at(name: gl.tensor, THREADS: gl.constexpr) -> None:
    """Arrive there, and wait until that many threads have."""
    gl.inline_asm_elementwise("bar.sync $1, $2; // $0", "=r,r,n", [name, THREADS], gl.int32, False, 1)


@gluon.jit
def buffers(source: tma.tensor_descriptor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(source.dtype, [COUNT] + source.block_shape, source.layout)  # noqa: RUF005


@gluon.jit
def stage(values: gl.tensor, view: gl.shared_memory_descriptor) -> None:
    """Write to a buffer of the warpgroup's own, once TMA and the other warps have read what it held."""
    tma.store_wait(0)
    barrier()
    view.store(values)


@gluon.jit
def start_store(
    values: gl.tensor,
    view: gl.shared_memory_descriptor,
    buffer: gl.shared_memory_descriptor,
    out: tma.tensor_descriptor,
    corner: gl.tuple,
) -> None:
    """Start a TMA store. `view` is `buffer` shaped as `values`. The kernel must end with `tma.store_wait(0)`."""
    stage(values, view)
    fence_async_shared()
    barrier()
    async_store(out, corner, buffer)
