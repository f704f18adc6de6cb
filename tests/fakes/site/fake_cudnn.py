"""A fake libcudnn: the legacy and the backend API, with made-up rules of support.

Algorithms 0 and 1 always run, 2 needs a stride of 1 and a workspace, and the rest never run.
The heuristic lists engines 0 to 49: 1 down-converts, 2 uses tensor cores, 3 is compiled at run
time, 4 is not deterministic and 5 cannot be built. The option `listed` names the heuristic's
engines instead; then every engine is plain, but for those that `refused`, `compiled` and
`nondeterministic` number. With `compute`, a plan really convolves host memory.
"""

import ctypes
import fcntl
import itertools
import os
import re
import struct
import time
from ctypes import c_float, c_int, c_int64, c_size_t, c_void_p
from math import prod

from fake_gpu import (
    CUDA,
    ORDER,
    append_to_log,
    c_library,
    crash,
    current_gpu,
    put,
    run_candidate,
    state,
)

BAD_PARAM, NOT_SUPPORTED, EXECUTION_FAILED = 2000, 3000, 5000
NAMES = {
    "Forward": ["IMPLICIT_GEMM", "IMPLICIT_PRECOMP_GEMM", "GEMM"],
    "BackwardData": ["ALGO_0", "ALGO_1", "FFT"],
    "BackwardFilter": ["ALGO_0", "ALGO_1", "FFT"],
}
VALUE_TYPES = {0: c_void_p, 2: ctypes.c_bool, 3: c_int64, 4: c_float, 6: c_void_p, 15: c_void_p}
MESSAGES = {
    status: ctypes.create_string_buffer(b"CUDNN_STATUS_" + name)
    for status, name in {2000: b"BAD_PARAM", 3000: b"NOT_SUPPORTED", 5000: b"FAILED"}.items()
}

objects = {}
addresses = itertools.count(16, 16)
functions = []


def export(signature, result=c_int, name=None):
    def register(function):
        def call(*arguments):
            return function(*arguments) or 0

        call.__name__ = name or function.__name__
        types = {"p": c_void_p, "i": c_int, "l": c_int64, "z": c_size_t}
        functions.append((call, result, [types[letter] for letter in signature]))
        return function

    return register


def read(address, ctype, count):
    return list((ctype * count).from_address(address))


def create(out, **fields):
    address = next(addresses)
    objects[address] = fields
    put(out, c_void_p, address)


def destroy(address):
    del objects[address]


export("", c_size_t, "cudnnGetVersion")(lambda: ORDER.get("cudnn", 91900))
export("", c_size_t, "cudnnGetCudartVersion")(lambda: CUDA)
export("i", c_void_p, "cudnnGetErrorString")(lambda status: ctypes.addressof(MESSAGES[status]))
export("pz", c_int, "cudnnGetLastErrorString")(lambda to, _: put(to, ctypes.c_char, *b"by rule"))
export("pp", c_int, "cudnnSetStream")(lambda handle, stream: objects[handle].update(stream=stream))
export("pi", c_int, "cudnnSetConvolutionMathType")(lambda address, math: None)
export("pi", c_int, "cudnnSetConvolutionGroupCount")(
    lambda address, n: objects[address].update(groups=n)
)
export("p", c_int, "cudnnBackendDestroyDescriptor")(destroy)
export("ip", c_int, "cudnnBackendCreateDescriptor")(
    lambda kind, address: create(address, kind=kind)
)
for kind in ("Tensor", "Filter", "Convolution"):
    export("p", c_int, f"cudnnCreate{kind}Descriptor")(create)
    export("p", c_int, f"cudnnDestroy{kind}Descriptor")(destroy)


@export("p")
def cudnnCreate(handle):
    """Create a handle.

    With the option `exclusive`, a file's name, one process gets a handle once another has been
    refused.
    """
    if path := ORDER.get("exclusive"):
        held = os.open(path, os.O_RDWR | os.O_CREAT)
        try:
            fcntl.lockf(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.write(held, b"refused")
            return EXECUTION_FAILED
        while not os.fstat(held).st_size:
            time.sleep(0.01)
    if "handle_log" in ORDER:
        append_to_log(ORDER["handle_log"], {"gpu": current_gpu(), "pid": os.getpid()})
    return create(handle)


@export("piipp")
def cudnnSetTensorNdDescriptor(address, data_type, count, sizes, strides):
    objects[address]["sizes"] = read(sizes, c_int, count)
    return BAD_PARAM if count < 4 else 0


@export("piiip")
def cudnnSetFilterNdDescriptor(address, data_type, layout, count, sizes):
    objects[address]["sizes"] = read(sizes, c_int, count)


@export("pipppii")
def cudnnSetConvolutionNdDescriptor(address, count, pad, stride, dilation, mode, compute_type):
    for name, values in {"pad": pad, "stride": stride, "dilation": dilation}.items():
        objects[address][name] = read(values, c_int, count)


def flops_of(x, w, y, pad, stride, dilation):
    """Return the FLOP count, or None if the three tensors do not make a convolution."""
    axes = zip(x[2:], w[2:], pad, stride, dilation, strict=True)
    size = [(i + 2 * p - e * (f - 1) - 1) // u + 1 for i, f, p, u, e in axes]
    return 2 * prod(y) * prod(w[1:]) if y == [x[0], w[0], *size] and x[1] % w[1] == 0 else None


def export_legacy_api(direction, order):
    def describe(first, second, convolution, result):
        sizes = dict(
            zip(order, (objects[address]["sizes"] for address in (first, second, result)), strict=1)
        )
        conv = objects[convolution]
        flops = flops_of(**sizes, pad=conv["pad"], stride=conv["stride"], dilation=conv["dilation"])
        workspaces = [0, 0, 4 * prod(sizes["x"])][: 3 if max(conv["stride"]) == 1 else 2]
        return flops, workspaces

    @export("pppppipp", name=f"cudnnGetConvolution{direction}Algorithm_v7")
    def heuristic(handle, first, second, convolution, result, capacity, count, results):
        runnable = len(describe(first, second, convolution, result)[1])
        listed = [1, 1, 0, 3, 2]
        for i, algo in enumerate(listed):
            status = 0 if algo < runnable else NOT_SUPPORTED
            deterministic = direction == "Forward" or algo != 0
            record = struct.pack("iifQiiiii", algo, status, -1, 0, deterministic, 0, 0, 0, 0)
            ctypes.memmove(results + 48 * i, record, len(record))
        put(count, c_int, len(listed))

    @export("pppppip", name=f"cudnnGetConvolution{direction}WorkspaceSize")
    def workspace(handle, first, second, convolution, result, algo, size):
        flops, workspaces = describe(first, second, convolution, result)
        if flops is None or algo >= len(workspaces):
            return NOT_SUPPORTED if flops else BAD_PARAM
        return put(size, c_size_t, workspaces[algo])

    @export("pppppppipzppp", name=f"cudnnConvolution{direction}")
    def call(handle, alpha, first, a, second, b, convolution, algo, space, size, beta, result, c):
        flops, workspaces = describe(first, second, convolution, result)
        scales = read(alpha, c_float, 1) + read(beta, c_float, 1)
        if size < workspaces[algo] or scales != [1, 0] or len({a, b, c, space}) < 4:
            return BAD_PARAM
        return execute(NAMES[direction][algo], flops)


def execute(name, flops):
    return EXECUTION_FAILED if ORDER.get("fail") == name else run_candidate(name, flops)


export_legacy_api("Forward", "xwy")
export_legacy_api("BackwardData", "wyx")
export_legacy_api("BackwardFilter", "xyw")


@export("piilp")
def cudnnBackendSetAttribute(address, attribute, value_type, count, values):
    values = read(values, VALUE_TYPES.get(value_type, c_int), count)
    objects[address][attribute] = [objects[item] for item in values] if value_type == 15 else values


def parts_of(graph):
    """Return x, w, y and the convolution. A second operation adds a bias, and writes y."""
    operation, *addition = graph[801]
    roles = {10: (704, 703, 705, 702), 12: (710, 709, 711, 708), 11: (716, 715, 717, 714)}
    x, w, y, conv = (operation[role][0] for role in roles[operation["kind"]])
    return x, w, addition[0][753][0] if addition else y, conv


def graph_flops(graph):
    x, w, y, conv = parts_of(graph)
    return flops_of(x[902], w[902], y[902], conv[105], conv[103], conv[102])


def plan_name(plan):
    (config,) = plan[401]
    knobs = sorted((knob[600][0], knob[601][0]) for knob in config.get(302, []))
    return f"eng{config[300][0][1301][0]}" + "".join(f"_k{knob}={value}" for knob, value in knobs)


@export("p")
def cudnnBackendFinalize(address):
    item = objects[address]
    if item["kind"] == 15 and graph_flops(item) is None:
        return BAD_PARAM
    if "listed" in ORDER and item["kind"] in (2, 5):
        number = (item if item["kind"] == 2 else item[401][0][300][0])[1301][0]
        item[402] = [ORDER.get("workspaces", {}).get(str(number), 1024 * number)]
        return NOT_SUPPORTED if number in ORDER.get("refused", ()) else 0
    if item["kind"] == 2 and item[1301][0] >= 60:
        return NOT_SUPPORTED
    if item["kind"] == 5:
        if ORDER.get("crash_building") == plan_name(item):
            crash()
        number = item[401][0][300][0][1301][0]
        item[402] = [1024 * number]
        if number == 3:
            time.sleep(ORDER.get("compile_s", 0.001))
        return NOT_SUPPORTED if number == 5 else 0
    return 0


def listed_config(graph, number):
    knobs = [{600: [13], 601: [1]}, {600: [2], 601: [number % 3]}] if number else []
    return {300: [{1300: graph, 1301: [number]}], 302: knobs}


def named_config(graph, name):
    number, *numbers = map(int, re.findall(r"-?[0-9]+", name))
    pairs = zip(numbers[::2], numbers[1::2], strict=True)
    return {300: [{1300: graph, 1301: [number]}], 302: [{600: [k], 601: [v]} for k, v in pairs]}


@export("piilpp")
def cudnnBackendGetAttribute(address, attribute, value_type, capacity, count, values):
    item = objects[address]
    state.queries += attribute == 202
    if "listed" in ORDER and attribute == 202:
        elements = [named_config(item[201], name) for name in ORDER["listed"]]
    elif "listed" in ORDER and attribute in (1303, 1305):
        order, number = ("nondeterministic", 4) if attribute == 1303 else ("compiled", 0)
        elements = [number] * (item[1301][0] in ORDER.get(order, ()))
    elif attribute == 202:
        elements = [listed_config(item[201], number) for number in range(ORDER.get("engines", 50))]
    elif attribute == 1303:
        elements = {1: [0, 1], 2: [0], 4: [4]}.get(item[1301][0], [])
    elif attribute == 1305:
        elements = [0] if item[1301] == [3] else []
    else:
        elements = item[attribute]
    put(count, c_int64, min(len(elements), capacity) if capacity else len(elements))
    if capacity and value_type == 15:
        for target, content in zip(read(values, c_void_p, capacity), elements, strict=False):
            objects[target].update(content)
    elif capacity:
        put(values, VALUE_TYPES.get(value_type, c_int), *elements[:capacity])


@export("ppp")
def cudnnBackendExecute(handle, plan, pack):
    plan = objects[plan]
    name, graph = plan_name(plan), plan[401][0][300][0][1300][0]
    bias = [addition[752][0] for addition in graph[801][1:]]
    if len(set(objects[pack][1001])) != 3 + len(bias):
        return BAD_PARAM
    addresses = dict(zip(objects[pack][1000], objects[pack][1001], strict=True))
    state.host_ns += 1000 * ORDER.get("host_us", {}).get(name, 0)

    def run(stream):
        status = execute(name, graph_flops(graph))
        if ORDER.get("compute") and not status:
            from fake_arithmetic import convolve

            end = convolve(graph[801][0]["kind"], *parts_of(graph), addresses, state.wrong, *bias)
            if ORDER.get("overrun") == name:
                ctypes.memset(end, 0, 288)
            state.executed.append((name, stream))
        return status

    return run(objects[handle]["stream"]) if state.captured is None else state.captured.append(run)


LIBRARY = c_library(functions)
