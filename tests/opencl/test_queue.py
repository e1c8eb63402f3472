import numpy as np
import pyopencl as cl
import pyopencl.array
import pyopencl.characterize
import pyopencl.tools
import pytest

from gpufsa import DataType, InputError
from gpufsa.opencl.discovery import open_device
from gpufsa.opencl.queue import Queue
from tests.harness import as_gpu, floats


def test_the_largest_tensor_is_not_rounded_up_past_the_devices_limit():
    queue = Queue(as_gpu(max_allocation=1 << 16))
    handles = [queue.empty([n], DataType.U8) for n in range((1 << 16) - 5000, (1 << 16) + 1, 500)]
    assert all(h.nbytes <= h.buffer.get_info(cl.mem_info.SIZE) <= 1 << 16 for h in handles)


def test_an_array_over_host_memory_is_copied_so_that_the_memory_may_go():
    queue, host = Queue(open_device()), floats(1000)
    buffer = cl.Buffer(queue.device.context, cl.mem_flags.USE_HOST_PTR, hostbuf=host)
    handle = queue.adopt(pyopencl.array.Array(queue.cl, host.shape, host.dtype, data=buffer))
    host[...] = 0
    np.testing.assert_array_equal(queue.download(handle), floats(1000))


def test_an_array_in_shared_virtual_memory_must_be_whole():
    queue = Queue(open_device())
    if not pyopencl.characterize.has_coarse_grain_buffer_svm(queue.device.cl):
        pytest.skip("the device has no shared virtual memory")
    allocator = pyopencl.tools.SVMAllocator(queue.device.context, queue=queue.cl)
    array = pyopencl.array.to_device(queue.cl, floats(100), allocator=allocator)
    np.testing.assert_array_equal(queue.download(queue.adopt(array)), floats(100))
    with pytest.raises(InputError, match="shared virtual memory"):
        queue.adopt(array[4:])


def test_arrays_of_one_shape_are_whole_pyopencl_arrays_that_share_nothing():
    queue = Queue(open_device())
    first, second = (queue.as_array(queue.upload(floats(3, 5, seed=seed))) for seed in (1, 2))
    first += 1
    assert first.events and not second.events
    np.testing.assert_array_equal((first + second).get(), floats(3, 5, seed=1) + 1 + floats(3, 5, seed=2))
