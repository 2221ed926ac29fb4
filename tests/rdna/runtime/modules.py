"""Loading code objects and launching their kernels."""

import ctypes
import math
from dataclasses import dataclass
from typing import NamedTuple

from hip import hip

from ..code_object import CodeObject, InvalidImage, Kernel, size_of_image_at
from ..footprint import Footprint
from ..interpreter import Dispatch, Module, Shape, code_object_at
from .devices import MAX_GRID, MAX_LDS, MAX_THREADS
from .scheduler import Work
from .status import Refusal, Status, Unsigned, call, expect, put, require
from .streams import enqueue, stream_at

MAX_ARGUMENT_SIZE = 4096


@dataclass(eq=False)
class Function:
    module: Module
    kernel: Kernel


class Launched(NamedTuple):
    """A kernel that has run, directly or in a graph."""

    code: CodeObject
    name: str
    grid: Shape
    block: Shape


@call("hipModuleLoadData")
def load_module(runtime, result, image):
    require(image, "the image is null")
    try:
        code = code_object_at(image, size_of_image_at(image))
    except InvalidImage as error:
        raise Refusal(Status.hipErrorInvalidImage, str(error)) from None
    if not code.runs_on(runtime.device.processor):
        reason = f"the code is for {code.target} and the device is {runtime.device.arch}"
        raise Refusal(Status.hipErrorNoBinaryForGpu, reason)
    module = runtime.interpreter.load(code)
    module.allocation.device = runtime.thread.device
    put(result, runtime.handles.add(module))


@call("hipModuleUnload")
def unload_module(runtime, handle):
    module = runtime.handles.remove(handle, Module)
    runtime.memory.free(module.allocation)
    for number, item in list(runtime.handles.live.items()):
        if isinstance(item, Function) and item.module is module:
            runtime.handles.remove(number, Function)


@call("hipModuleGetFunction")
def get_function(runtime, result, handle, name_address):
    module = runtime.handles.get(handle, Module)
    require(name_address, "the name is null")
    name = ctypes.string_at(name_address).decode()
    if name not in module.code.kernels:
        raise Refusal(Status.hipErrorNotFound, f"the code object has no kernel {name}")
    put(result, runtime.handles.add(Function(module, module.code.kernels[name])))


@call("hipModuleLaunchKernel")
def launch_kernel(
    runtime,
    handle,
    grid_x: Unsigned,
    grid_y: Unsigned,
    grid_z: Unsigned,
    block_x: Unsigned,
    block_y: Unsigned,
    block_z: Unsigned,
    dynamic_lds: Unsigned,
    stream_handle,
    parameters,
    extra,
):
    function, stream = runtime.handles.get(handle, Function), stream_at(runtime, stream_handle)
    module, kernel = function.module, function.kernel
    same_device = module.allocation.device == stream.device == runtime.thread.device
    reason = f"{kernel.name}: the module, the stream and the thread are not on one device"
    require(same_device, reason, Status.hipErrorInvalidDevice)
    require(not (parameters and extra), f"{kernel.name}: both kernelParams and extra are given")
    arguments = (
        read_buffer(runtime, kernel, extra) if extra else read_parameters(kernel, parameters)
    )
    grid, block = (grid_x, grid_y, grid_z), (block_x, block_y, block_z)
    dispatch = Dispatch(module, kernel, grid, block, arguments, dynamic_lds)
    check_limits(runtime, dispatch)

    def run(record_footprint: bool) -> list[Footprint]:
        require(module.allocation.live, f"{kernel.name} runs after its module was unloaded")
        runtime.launches.append(Launched(module.code, kernel.name, grid, block))
        footprint = runtime.interpreter.run(dispatch, record_footprint)
        return [footprint] if footprint else []

    enqueue(runtime, stream, Work(f"the kernel {kernel.name}", run))


def check_limits(runtime, dispatch: Dispatch) -> None:
    kernel, grid, block = dispatch.kernel, dispatch.grid, dispatch.block

    def check(condition: bool, problem: str, status=Status.hipErrorInvalidConfiguration) -> None:
        if not condition:
            reason = f"{kernel.name} with grid {grid} and block {block}: {problem}"
            require(condition, reason, status)

    check(0 not in grid + block, "a dimension is 0")
    for groups, size, limit in zip(grid, block, MAX_GRID, strict=True):
        expect(runtime, groups <= limit, f"{kernel.name}: the grid's limits are {MAX_GRID}")
        check(groups * size < 2**32, "a dimension has 2^32 threads or more")
    threads, bound = math.prod(block), kernel.metadata[".max_flat_workgroup_size"]
    invalid, failure = Status.hipErrorInvalidValue, Status.hipErrorLaunchFailure
    check(threads <= MAX_THREADS, f"a block has at most {MAX_THREADS} threads", invalid)
    check(threads <= bound, f"it is compiled for at most {bound} threads", failure)
    required = tuple(kernel.metadata.get(".reqd_workgroup_size", block))
    check(block == required, f"it is compiled for the block {required}")
    check(dispatch.lds_size <= MAX_LDS, f"it needs {dispatch.lds_size} bytes of LDS", invalid)
    check(kernel.argument_size <= MAX_ARGUMENT_SIZE, "its arguments are larger than 4 KiB")


def read_buffer(runtime, kernel: Kernel, extra: int) -> bytes:
    words = ctypes.cast(extra, ctypes.POINTER(ctypes.c_uint64))
    require(
        words[0] == hip.HIP_LAUNCH_PARAM_BUFFER_POINTER
        and words[2] == hip.HIP_LAUNCH_PARAM_BUFFER_SIZE
        and words[4] == hip.HIP_LAUNCH_PARAM_END
        and words[1]
        and words[3],
        f"{kernel.name}: extra is not {{BUFFER_POINTER, buffer, BUFFER_SIZE, &size, END}}",
    )
    buffer, size = words[1], ctypes.c_size_t.from_address(words[3]).value
    alignment, needed = kernel.metadata[".kernarg_segment_align"], kernel.argument_size
    expect(
        runtime,
        size in (needed, needed + -needed % alignment),
        f"{kernel.name} takes {needed} bytes of arguments, not {size}",
    )
    reason = f"{kernel.name}'s arguments need {alignment}-byte alignment"
    expect(runtime, buffer % alignment == 0, reason)
    return ctypes.string_at(buffer, min(size, needed))


def read_parameters(kernel: Kernel, parameters: int) -> bytes:
    require(parameters or not kernel.arguments, f"{kernel.name} is given no arguments")
    pointers = ctypes.cast(parameters, ctypes.POINTER(ctypes.c_uint64))
    packed = bytearray(kernel.argument_size)
    for index, argument in enumerate(kernel.arguments):
        offset, size = argument[".offset"], argument[".size"]
        packed[offset : offset + size] = ctypes.string_at(pointers[index], size)
    return bytes(packed)
