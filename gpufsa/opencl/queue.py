"""A command queue, with the tensors and launches that go through it."""

from __future__ import annotations

import copy
import functools
import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
import pyopencl as cl
import pyopencl.array
import pyopencl.tools

from gpufsa.core.errors import DeviceError, InputError
from gpufsa.core.types import DataType, bytes_of
from gpufsa.opencl.device import Device
from gpufsa.opencl.handles import TensorHandle
from gpufsa.opencl.host_buffers import HostBuffers
from gpufsa.opencl.host_memory import aligned, release_free_pages

MAX_IDLE_BYTES = 64 << 20
# A buffer that is appended to grows by an eighth, and by at least so many bytes.
MIN_GROWTH = 128 << 10
# From this size on, a device that shares the host's memory uses inputs and outputs where they are.
MIN_IN_PLACE_BYTES = 1 << 20
_PAGE = 4096
# Kernels may not read the first kind, and the second may be misaligned or freed before they do.
_NOT_IN_PLACE: Any = cl.mem_flags.WRITE_ONLY | cl.mem_flags.USE_HOST_PTR
_FILLED: Any = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR

WAITING = "waiting for the device"


class Span(NamedTuple):
    """`what` kept the host from enqueuing more, between two readings of `time.perf_counter`."""

    what: str
    start: float
    end: float


class Queue:
    """An in-order queue. Buffers for inputs and outputs come from its pool and return there.

    Where the device's profile says so, `upload` and `download_later` do not wait for their copies.
    Leave their arrays alone until `wait` has returned. Set `spans` to a list to have each wait added to it.
    """

    def __init__(self, device: Device, profiling: bool = False) -> None:
        self.device, self._context = device, device.context
        properties: Any = cl.command_queue_properties.PROFILING_ENABLE if profiling else 0
        self.cl = cl.CommandQueue(device.context, properties=properties)
        # PoCL otherwise allocates at first use, and crashes if that fails.
        at_once = cl.mem_flags.ALLOC_HOST_PTR if device.cl.type & cl.device_type.CPU else 0
        self._flags: Any = cl.mem_flags.READ_WRITE | at_once
        self._pool = pyopencl.tools.MemoryPool(pyopencl.tools.ImmediateAllocator(self.cl, self._flags))
        self._deferred = device.target.profile.deferred_copies
        self._unpooled_bytes = device.target.profile.unpooled_bytes
        # The events of copies that may be under way. Dropping one waits for it.
        self.copies: list[Any] = []
        self._in_place = device.target.shared_memory and device.target.profile.in_place_tensors
        # The buffers on the host's arrays that launches may be using. They hold those arrays.
        self._lent: list[Any] = []
        self._coherent = self._in_place and device.probed.coherent
        self._host_buffers = HostBuffers(self._context)
        # The arrays to fill once the launches are done, each with the window to copy.
        self._awaited: list[tuple[Any, Any]] = []
        self.spans: list[Span] | None = None
        self._blank = functools.lru_cache(256)(functools.partial(_blank_array, self.cl))

    def spend(self, what: str, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Call a function, and add its time to `spans` if they are kept."""
        if self.spans is None:
            return function(*arguments, **keywords)
        start, result = time.perf_counter(), function(*arguments, **keywords)
        self.spans.append(Span(what, start, time.perf_counter()))
        return result

    def seconds(self, event: Any, since: int = 0) -> tuple[float, float]:
        """When a finished command started, after a reading of the device's clock, and how long it took."""
        start, tick = event.profile.start, self.device.target.tick_nanoseconds / 1e9
        return (start - since) * tick, (event.profile.end - start) * tick

    def _checked(self, nbytes: int) -> int:
        limit = self.device.target.max_allocation
        if nbytes > limit:
            raise DeviceError(f"A tensor needs {nbytes:,} bytes, but the device allocates at most {limit:,}.")
        return max(nbytes, 1)  # OpenCL has no empty buffers.

    def allocate(self, nbytes: int) -> Any:
        """A buffer to keep."""
        return cl.Buffer(self._context, self._flags, self._checked(nbytes))

    def constant(self, array: Any) -> Any:
        """A buffer to keep, which starts with an array's data."""
        buffer = self.allocate(array.nbytes)
        self.write(buffer, array)
        return buffer

    def weights(self, array: Any) -> Any:
        """A buffer that kernels only read. It may use the array's own memory, which must not change."""
        if self.device.target.shared_memory and array.size and _is_shareable(array):
            self._checked(array.nbytes)
            flags = cl.mem_flags.READ_ONLY | cl.mem_flags.USE_HOST_PTR
            return cl.Buffer(self._context, flags, hostbuf=bytes_of(array))
        return self.constant(array)

    def empty(self, shape: Sequence[int], dtype: DataType) -> TensorHandle:
        nbytes = self._checked(math.prod(shape) * dtype.itemsize)
        # The pool rounds sizes up, by as much as a sixteenth.
        pooled = nbytes + nbytes // 16 < self.device.target.max_allocation
        return TensorHandle((self._pool if pooled else self).allocate(nbytes), tuple(shape), dtype)

    def pinned(self, shape: Sequence[int], dtype: Any) -> Any:
        """A NumPy array that the device reads fastest: in place, or else from page-locked memory."""
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        if self._in_place:
            return aligned(nbytes, _PAGE).view(dtype).reshape(shape)
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR
        buffer = cl.Buffer(self._context, flags, self._checked(nbytes))
        access: Any = cl.map_flags.READ | cl.map_flags.WRITE
        mapped = cl.enqueue_map_buffer(self.cl, buffer, access, 0, (buffer.size,), np.dtype("u1"))[0]
        return mapped[:nbytes].view(dtype).reshape(shape)

    def _transfer(self, to: Any, source: Any, deferred: bool) -> None:
        if deferred:
            self.copies.append(cl.enqueue_copy(self.cl, to, source, is_blocking=False))
        else:
            self.spend(WAITING, cl.enqueue_copy, self.cl, to, source)
            self.copies.clear()

    def wait(self) -> None:
        """Wait for the copies to and from the host. If one is from a window, this settles the queue."""
        if awaited := self._awaited:
            if self.device.target.can_wait:
                # One of the device's threads needs this core. If it is soon done, this one need not sleep.
                os.sched_yield()
            self.settle()
            for array, window in awaited:
                array[...] = window
        elif self.copies:
            self.spend(WAITING, self.copies[-1].wait)
            self.copies.clear()

    def write(self, buffer: Any, array: Any, deferred: bool = False) -> None:
        if array.size == 1:
            # Unlike a copy, a fill does not wait for earlier launches: a loop's counter stalls nothing.
            cl.enqueue_fill_buffer(self.cl, buffer, bytes_of(array), 0, array.nbytes)
        elif array.size:
            self._transfer(buffer, bytes_of(array), deferred)

    def upload(self, array: Any) -> TensorHandle:
        dtype = DataType.from_numpy(array.dtype)
        if array.dtype is not dtype.numpy:
            array = array.astype(dtype.numpy, copy=False)
        if 0 < array.nbytes <= self._unpooled_bytes:
            buffer = cl.Buffer(self._context, _FILLED, 0, bytes_of(array))
            return TensorHandle(buffer, array.shape, dtype)
        handle = self.empty(array.shape, dtype)
        self.write(handle.buffer, array, self._deferred)
        return handle

    def borrow(self, array: Any) -> TensorHandle:
        """Like `upload`, but the array may be used in place. Leave it alone until `settle` has returned."""
        if self._coherent and 0 < array.nbytes < MIN_IN_PLACE_BYTES:
            handle = self._host_buffers.take(array.shape, array.dtype)
            handle.window[...] = array
            return handle
        is_large = self._in_place and array.nbytes >= MIN_IN_PLACE_BYTES
        if is_large and _is_shareable(array, self.device.target.profile.input_alignment):
            return replace(self._lend(array, cl.mem_flags.READ_ONLY), window=array)
        return self.upload(array)

    def empty_for_host(self, shape: Sequence[int], dtype: DataType) -> TensorHandle:
        """Like `empty`, for a tensor that is to be downloaded and then dropped. That may need no copy."""
        nbytes = math.prod(shape) * dtype.itemsize
        if self._coherent and 0 < nbytes < MIN_IN_PLACE_BYTES:
            return self._host_buffers.take(tuple(shape), dtype.numpy)
        if self._in_place and nbytes >= MIN_IN_PLACE_BYTES:
            array = aligned(self._checked(nbytes), _PAGE).view(dtype.numpy).reshape(shape)
            return replace(self._lend(array, cl.mem_flags.READ_WRITE), home=array)
        return self.empty(shape, dtype)

    def _lend(self, array: Any, access: Any) -> TensorHandle:
        self._checked(array.nbytes)
        buffer = cl.Buffer(self._context, access | cl.mem_flags.USE_HOST_PTR, hostbuf=bytes_of(array))
        self._lent.append(buffer)
        return TensorHandle(buffer, array.shape, DataType.from_numpy(array.dtype))

    def settle(self) -> None:
        """Wait until the device uses none of the host's arrays. Ctrl-C cannot cut this short."""
        self._awaited = []
        self.copies.clear()
        if self._lent or self._host_buffers.taken:
            self.finish()
            self._lent.clear()
            self._host_buffers.recycle()

    def adopt(self, array: Any) -> TensorHandle:
        """A NumPy or pyopencl array as a tensor on this queue's device."""
        if not isinstance(array, pyopencl.array.Array):
            return self.upload(array)
        if array.context != self._context:
            raise InputError("A pyopencl array is from another context: create it on the session's queue.")
        if not array.flags.c_contiguous:
            raise InputError("A pyopencl array is not contiguous in row-major order.")
        dtype, whole = DataType.from_numpy(array.dtype), cast(Any, array.base_data)
        if not array.size:
            return self.empty(array.shape, dtype)
        is_buffer = hasattr(whole, "flags")
        in_order = array.queue is not None and array.queue == self.cl
        readable = in_order and not (is_buffer and whole.flags & _NOT_IN_PLACE)
        if readable and not array.offset:
            return TensorHandle(whole, array.shape, dtype)
        if not is_buffer:
            raise InputError("An array in shared virtual memory must be whole, and on the session's queue.")
        span: Any = {"src_offset": array.offset, "byte_count": array.nbytes}
        if readable:
            handle = self.empty(array.shape, dtype)
            cl.enqueue_copy(self.cl, handle.buffer, whole, **span)
            return handle
        # Another queue may write to its array, or reuse the buffer, before our launches have read it.
        # It makes the copy itself, and not into our pool, whose buffers may still be in use here.
        queue, buffer = array.queue or self.cl, self.allocate(array.nbytes)
        array.finish()
        cl.enqueue_copy(queue, buffer, whole, **span)
        queue.finish()
        return TensorHandle(buffer, array.shape, dtype)

    def download(self, handle: TensorHandle) -> Any:
        array = self.download_later(handle)
        self.wait()
        return array

    def download_later(self, handle: TensorHandle, into: Any = None) -> Any:
        """The array that holds the tensor once `wait` has returned."""
        array = into
        if array is None:
            # Reading a buffer into the memory that it lies on is OpenCL's way to bring that up to date.
            array, handle.home = handle.home, None
        if array is None:
            array = np.empty(handle.shape, handle.dtype.numpy)
        if handle.window is not None:
            self._awaited.append((array, handle.window))
        elif array.size:
            self._transfer(bytes_of(array), handle.buffer, self._deferred)
        return array

    def copy(self, handle: TensorHandle) -> TensorHandle:
        twin = self.empty(handle.shape, handle.dtype)
        if handle.nbytes:
            cl.enqueue_copy(self.cl, twin.buffer, handle.buffer, byte_count=handle.nbytes)
        return twin

    def extended(self, handle: TensorHandle, shape: tuple[int, ...]) -> TensorHandle:
        """A longer tensor in the same buffer as a tensor. If that has no room, the tensor moves first."""
        nbytes = math.prod(shape) * handle.dtype.itemsize
        if nbytes > handle.buffer.size:
            roomy = min(nbytes + max(nbytes // 8, MIN_GROWTH), self.device.target.max_allocation)
            buffer = self.allocate(max(nbytes, roomy))
            # A decoder's caches fill together. Waiting frees each old buffer before the next is replaced.
            cl.enqueue_copy(self.cl, buffer, handle.buffer, byte_count=handle.nbytes).wait()
            handle.buffer = buffer
            if self.device.target.shared_memory:
                release_free_pages()
        return TensorHandle(handle.buffer, shape, handle.dtype)

    def as_array(self, handle: TensorHandle) -> Any:
        """The tensor as a pyopencl array, with no copy."""
        # Constructing one takes as long as four launches.
        array = copy.copy(self._blank(handle.shape, handle.dtype))
        array.base_data, array.events = handle.buffer, []
        return array

    def finish(self) -> None:
        self.spend(WAITING, self.cl.finish)

    def release(self) -> None:
        """Give the pool's idle buffers back to the driver."""
        self._pool.free_held()

    def trim(self) -> None:
        """Release idle buffers if they are many: each new shape leaves some of its own sizes."""
        if self._pool.managed_bytes > 2 * self._pool.active_bytes + MAX_IDLE_BYTES:
            self.release()

    def close(self) -> None:
        """Finish, and keep no buffer from now on. Tensors already handed out stay valid."""
        self.finish()
        self._pool.stop_holding()
        self._host_buffers = HostBuffers(self._context)


def _is_shareable(array: Any, alignment: int = _PAGE) -> bool:
    """Most drivers use host memory in place only if it starts a page."""
    return bool(array.flags.c_contiguous and array.flags.writeable and array.ctypes.data % alignment == 0)


def _blank_array(queue: Any, shape: tuple[int, ...], dtype: DataType) -> Any:
    """A pyopencl array that has yet to be given its buffer."""
    array = pyopencl.array.Array(queue, shape, dtype.numpy, allocator=cast(Any, lambda _: None))
    array.allocator = None
    return array


def set_scalar(kernel: Any, position: int, data: bytes) -> None:
    """Set an argument that is a number. The public `set_arg` takes a hundred times as long over one."""
    kernel._set_arg_buf(position, data)


class BoundKernel:
    """A kernel object of its own with its arguments set, ready to be enqueued again and again."""

    __slots__ = ("global_size", "is_steady", "kernel", "local_size", "repeats")

    def __init__(self, program: Any, name: str, local_size: tuple[int, ...]) -> None:
        self.kernel = cl.Kernel(program, name)
        self.local_size = local_size
        self.global_size: tuple[int, ...] = ()
        self.repeats = range(1)
        # Whether its arguments stay as they are until the sizes change.
        self.is_steady = False
