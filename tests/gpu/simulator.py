"""A simulated GPU: real `cuda:0` tensors over host memory, computed by torch's CPU kernels.

Only the bottom of the dispatcher is replaced. CUDA's autocast, autograd's device checks and every
`is_cuda` branch are the real ones. Installing it cannot be undone, so it needs its own process:

    pytest -p tests.gpu.simulator -m cuda
"""

import ctypes
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import warnings
from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

CUDA, CPU = torch.device("cuda:0"), torch.device("cpu")
TORCH_RELEASE = "2.14"  # whose private APIs are used here
aten = torch.ops.aten


def why_unavailable():
    """Return why this torch cannot simulate a GPU, or None if it can."""
    if sys.platform != "linux" or not torch.version.cuda:
        return f"the simulated GPU needs a CUDA build of torch on Linux, not {torch.__version__}"
    if not torch.__version__.startswith(f"{TORCH_RELEASE}."):
        return f"the simulated GPU needs torch {TORCH_RELEASE}, not {torch.__version__}"
    if not shutil.which(compiler := _compiler()[0]):
        return f"the simulated GPU needs a C++ compiler, and {compiler} was not found"
    return None


def _compiler():
    return shlex.split(os.environ.get("CXX") or "c++")


# Watching what the host does


@dataclass
class Counts:
    """Ops that launch kernels, and waits for the device, each by (line of sgg, op)."""

    ops: Counter = field(default_factory=Counter)
    waits: Counter = field(default_factory=Counter)
    uploaded: Counter = field(default_factory=Counter)  # bytes, by dtype


_counting, _strict = [], []
_thread = threading.local()


@contextmanager
def counting():
    """Count the ops and the waits of all threads inside the block."""
    _counting.append(counts := Counts())
    try:
        yield counts
    finally:
        _counting.pop()


def _note_op(name):
    if _counting and not getattr(_thread, "uncounted", False):
        _counting[-1].ops[_calling_line(), name] += 1


def _note_wait(cause):
    if getattr(_thread, "waiting_is_an_error", False):
        raise RuntimeError(f"called a synchronizing CUDA operation ({cause})")
    if _counting and not getattr(_thread, "uncounted", False):
        _counting[-1].waits[_calling_line(), cause] += 1


@contextmanager
def refusing_tf32():
    """Inside the block, it is an error to multiply with TF32 or cuDNN's attention allowed."""
    _strict.append(True)
    try:
        yield
    finally:
        _strict.pop()


def _check_switches(name):
    backends = torch.backends
    ops = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    if _strict and any(op.fp32_precision == "tf32" for op in ops):
        raise RuntimeError(f"{name} would run in TF32, at {_calling_line()}")
    if _strict and name == "attention" and backends.cuda.cudnn_sdp_enabled():
        raise RuntimeError(f"attention would go to cuDNN, at {_calling_line()}")


def _calling_line():
    frame = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("sgg."):
        frame = frame.f_back
    return f"{frame.f_globals['__name__']}:{frame.f_lineno}" if frame else ""


# Memory


def _on_host(tensor):
    """Return a CPU tensor over the same memory."""
    if not tensor.is_cuda:
        return tensor
    view = (tensor.storage_offset(), tensor.shape, tensor.stride())
    return torch.empty(0, dtype=tensor.dtype, device=CPU).set_(tensor.untyped_storage().host, *view)


def _on_gpu(tensor):
    """Return a CUDA tensor over the same memory."""
    host = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), CUDA, host.nbytes())
    storage.host = host
    view = {"size": tensor.shape, "stride": tensor.stride(), "dtype": tensor.dtype}
    view["storage_offset"] = tensor.storage_offset()
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(view, storage)


def _is_pinned(tensor):
    return hasattr(tensor.untyped_storage(), "pinned")


def _pin_memory(tensor):
    if tensor.is_cuda:
        raise RuntimeError("only dense CPU tensors can be pinned")
    if not _is_pinned(tensor):
        tensor = tensor.clone()
        tensor.untyped_storage().pinned = True
    return tensor


def _record_stream(tensor, stream):
    if not tensor.is_cuda:
        raise NotImplementedError("record_stream needs a CUDA tensor")


# What CUDA's kernels refuse, and when they make the host wait


def _names(words):
    return frozenset(words.split())


# They read a value, or the size of their output depends on values.
_WAITING = _names("""_local_scalar_dense nonzero masked_select _unique2 unique_dim equal
    unique_consecutive bincount nms allclose""")
_NO_KERNEL = _names("""empty empty_strided empty_like new_empty new_empty_strided resize_
    _local_scalar_dense""")
_INDEXING = _names("index index_put index_put_ _index_put_impl_")
_MIXING_DEVICES = _names("copy_ _to_copy _pack_padded_sequence _foreach_copy_")
_TAKING_HOST_SCALARS = _names("""fill_ masked_fill_ masked_fill index_fill_ index_fill
    _foreach_mul_ floor_divide mul_ div_ add_ sub_""")
_FLOAT_ONLY = _names("mm addmm bmm baddbmm mv dot convolution")
_NOT_REPLACED = _names("""set_ record_stream is_pinned _pin_memory _unsafe_view is_set_to
    unsafe_split unsafe_split_with_sizes is_same_size lift_fresh""")


def _check(op, name, tensors, arguments, options):
    """Raise what the CUDA kernel would raise, and note whether it would wait."""
    on_host = [tensor for tensor in tensors if tensor.is_cpu]
    if name in _INDEXING:
        on_host = _check_indexing(*arguments[:3])
    elif torch.Tag.pointwise in op.tags or name in _TAKING_HOST_SCALARS:
        written = op._schema.is_mutable and tree_leaves(arguments[0])[0]
        on_host = [tensor for tensor in on_host if tensor.ndim or tensor is written]
    if on_host and name not in _MIXING_DEVICES:
        raise RuntimeError(f"Expected all tensors to be on the same device, but got cpu ({op})")
    if name == "_pack_padded_sequence" and arguments[1].is_cuda:
        raise RuntimeError("'lengths' argument should be a 1D CPU int64 tensor")
    if options.get("generator") is not None:
        raise RuntimeError(f"Expected a 'cuda' device type for generator but found 'cpu' ({op})")
    if name in _FLOAT_ONLY and not tensors[0].is_floating_point():
        raise RuntimeError(f'"{name}_cuda" not implemented for {tensors[0].dtype}')
    if name in _FLOAT_ONLY or name == "convolution_backward":
        _check_switches(name)
    if name in _WAITING or (name == "repeat_interleave" and options.get("output_size") is None):
        _note_wait(name)
    elif name == "copy_":
        _check_copy(arguments[1], arguments[0].device, arguments[2:] == (True,))
    elif name == "_to_copy":
        _check_copy(arguments[0], options.get("device") or CUDA, options.get("non_blocking"))


def _check_indexing(indexed, indices, values=None):
    """Return the operands that are on the host and must not be."""
    if indexed.is_cpu:
        raise RuntimeError("indices should be either on cpu or on the same device (cpu)")
    indices = [index for index in indices if index is not None]
    has_host_values = values is not None and values.is_cpu
    is_masked_fill = has_host_values and values.numel() == 1 and len(indices) == 1
    for index in indices:
        if index.is_cpu:
            _note_wait("host index")
        elif index.dtype is torch.bool and not is_masked_fill:
            _note_wait("mask index")
    return [values] if has_host_values and values.ndim else []


def _check_copy(source, device, non_blocking):
    if source.device.type == device.type or not source.numel():
        return
    if source.is_cpu and _counting:
        _counting[-1].uploaded[source.dtype] += source.nbytes
    if source.is_cuda and not non_blocking:
        _note_wait("download")
    # The driver may wait before it stages pageable memory, whatever `non_blocking` says.
    elif source.is_cpu and not (non_blocking and _is_pinned(source)):
        _note_wait("upload")


# Kernels


def _widening(op):
    return lambda values, dim, widens: op(values.float() if widens else values, dim, False)


def _narrowing(op):
    return lambda gradient, output, dim, dtype: op(gradient, output, dim, gradient.dtype).to(dtype)


def _fused_lstm_cell(input_gates, hidden_gates, memory):
    assert input_gates.shape == hidden_gates.shape == (len(memory), 4 * memory.shape[1])
    assert input_gates.dtype == hidden_gates.dtype == memory.dtype
    # torch's own cell, with weights that pass the gates through, so its gate order is what counts.
    gates, width = input_gates.float() + hidden_gates.float(), memory.shape[1]
    weights = torch.eye(4 * width, device=CPU), gates.new_zeros(4 * width, width)
    results = torch.lstm_cell(gates, (memory.float(), memory.float()), *weights)
    return *(each.to(memory.dtype) for each in results), torch.empty_like(input_gates)


_ONLY_ON_CUDA = {  # forms that the CPU's kernels lack
    "_softmax": _widening(aten._softmax),
    "_log_softmax": _widening(aten._log_softmax),
    "_softmax_backward_data": _narrowing(aten._softmax_backward_data),
    "_log_softmax_backward_data": _narrowing(aten._log_softmax_backward_data),
    "_thnn_fused_lstm_cell": _fused_lstm_cell,
}


def _kernel(op):
    """Return a CUDA kernel for `op` that runs its CPU kernel on the same memory."""
    schema = op._schema
    name = schema.name.partition("::")[2]
    takes_device = any(each.name == "device" and each.kwarg_only for each in schema.arguments)
    compute = _ONLY_ON_CUDA.get(name, op)

    def run(*arguments, **options):
        tensors = [each for each in tree_leaves((arguments, options)) if torch.is_tensor(each)]
        _check(op, name, tensors, arguments, options)
        stays_on_host = takes_device and (options.get("device") or CUDA).type != "cuda"
        if takes_device and not stays_on_host:
            options["device"] = CPU
        options.pop("pin_memory", None)
        twins = {id(tensor): _on_host(tensor) for tensor in tensors}
        moved, named = tree_map_only(torch.Tensor, lambda t: twins[id(t)], (arguments, options))
        casts = torch.is_autocast_enabled("cpu")
        with torch.autocast("cpu", enabled=False) if casts else nullcontext():
            results = compute(*moved, **named)
        if name not in _NO_KERNEL:
            _note_op(name)
        for tensor in tensors if schema.is_mutable else ():
            if _place(twin := twins[id(tensor)]) != _place(tensor):
                tensor.data = _on_gpu(twin)  # an `out=` that was resized
        if stays_on_host:
            return results
        if name == "_pack_padded_sequence":
            return _on_gpu(results[0]), results[1]
        given = {id(twins[id(tensor)]): tensor for tensor in tensors}
        return tree_map_only(
            torch.Tensor, lambda t: given[id(t)] if id(t) in given else _on_gpu(t), results
        )

    return run


def _place(tensor):
    return tensor.shape, tensor.stride(), tensor.data_ptr()


class _Hop(torch.autograd.Function):
    """A differentiable move to the other device, which a real GPU would not make."""

    @staticmethod
    def forward(context, tensor):
        return _on_host(tensor).clone() if tensor.is_cuda else _on_gpu(tensor.clone())

    backward = forward


def _through_host(op, arguments, options):
    """Run a composite op that would ask cuDNN or the card before it dispatches."""
    _note_op(op.__name__)
    _thread.uncounted = True
    try:
        moved, named = tree_map_only(
            torch.Tensor, lambda t: _Hop.apply(t) if t.is_cuda else t, (arguments, options)
        )
        return tree_map_only(torch.Tensor, _Hop.apply, op(*moved, **named))
    finally:
        _thread.uncounted = False


def _lstm(*arguments):
    rows, batch_sizes, _, weights, _, _, _, training, *_ = arguments
    assert batch_sizes.is_cpu, "batch_sizes tensor should be on CPU"
    assert all(each.is_cuda and each.dtype == rows.dtype for each in weights)
    _check_switches("lstm")
    results = _through_host(aten.lstm.data, arguments, {})
    if not training and results[0].requires_grad:
        results[0].register_hook(_refuse_lstm_backward)
    return results


def _refuse_lstm_backward(gradient):
    raise RuntimeError("cudnn RNN backward can only be called in training mode")


def _attention(*arguments, **options):
    assert all(each.is_cuda for each in tree_leaves((arguments, options)) if torch.is_tensor(each))
    _check_switches("attention")
    return _through_host(aten.scaled_dot_product_attention.default, arguments, options)


def _coalesce(sparse):
    parts = _on_host(sparse._indices()), _on_host(sparse._values())
    merged = torch.sparse_coo_tensor(*parts, sparse.shape, check_invariants=True).coalesce()
    _note_wait("coalesce")
    parts = _on_gpu(merged.indices()), _on_gpu(merged.values())
    return torch.sparse_coo_tensor(*parts, sparse.shape, is_coalesced=True, check_invariants=False)


@cache
def _own_kernel(name):
    """Return one of sgg's CUDA kernels: its threads' code, run on the host."""
    from sgg import native

    kernel = native.bind(f"{name}_as_cuda", [ctypes.c_void_p])

    def run(problem, device, stream):
        _note_op(name)
        kernel(problem)

    return run


# Installing


_PROPERTIES = SimpleNamespace(name="Simulated GPU", major=9, minor=0, total_memory=80 << 30)


class _Stream:
    cuda_stream, device = 0, CUDA

    def __init__(self, *_, **__): ...

    def synchronize(self):
        _note_wait("stream")


def _nothing(*_, **__): ...


def _load_driver():
    root, source = Path(torch.__file__).parent, Path(__file__).with_name("driver.cpp")
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{root / 'include'}", f"-L{root / 'lib'}"]
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/driver.so"
        subprocess.run(
            [*_compiler(), *flags, source, "-o", library, "-lc10", "-ltorch_cpu"], check=True
        )
        ctypes.CDLL(library).install()


def _replace_runtime():
    cuda = torch.cuda
    torch.accelerator.is_available = lambda: False
    torch.accelerator.current_accelerator = _nothing
    torch.autograd.set_multithreading_enabled(False)
    torch.backends.cudnn.enabled = False
    cuda._lazy_init = cuda.set_device = cuda._sleep = _nothing
    cuda.manual_seed_all = cuda.empty_cache = _nothing
    cuda.is_available = cuda.is_bf16_supported = lambda *_, **__: True
    cuda.is_current_stream_capturing = lambda: False
    cuda.device_count = lambda: 1
    cuda.current_device = cuda.max_memory_allocated = lambda *_: 0
    cuda._exchange_device = cuda._maybe_exchange_device = lambda index: 0
    cuda.get_device_properties = lambda *_: _PROPERTIES
    cuda.synchronize = lambda *_: _note_wait("device")
    cuda.set_sync_debug_mode = lambda mode: setattr(_thread, "waiting_is_an_error", mode == "error")
    cuda.Stream = cuda.current_stream = _Stream
    cuda.stream = lambda stream: nullcontext()
    torch.Tensor.pin_memory, torch.Tensor.is_pinned = _pin_memory, _is_pinned
    torch.Tensor.record_stream = _record_stream


def _replace_kernels():
    """Return the libraries of the new kernels, which last as long as the libraries do."""
    libraries = {space: torch.library.Library(space, "IMPL") for space in ("aten", "torchvision")}
    keys = ("CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, own_name = full_name.partition("::")
        name, _, overload = own_name.partition(".")
        if space not in libraries or name in _NOT_REPLACED:
            continue
        if any(torch._C._dispatch_has_kernel_for_dispatch_key(full_name, key) for key in keys):
            op = getattr(getattr(getattr(torch.ops, space), name), overload or "default")
            if name == "resize_" or not (op.is_view or torch.Tag.inplace_view in op.tags):
                libraries[space].impl(own_name, _kernel(op), "CUDA", allow_override=True)
    for key in ("AutogradCUDA", "CUDA"):
        libraries["aten"].impl("lstm.data", _lstm, key)
        libraries["aten"].impl("scaled_dot_product_attention", _attention, key)
    libraries["aten"].impl("_coalesce", _coalesce, "SparseCUDA", allow_override=True)
    return libraries


def _replace_own_kernels():
    from sgg import native
    from sgg.ops.kernels import launch

    # The threads' code is in the CPU library, so no nvcc is needed.
    native.available = lambda backend="cpu": native.library.available("cpu")
    launch._on_cuda = _own_kernel


_libraries = {}


def is_installed():
    return bool(_libraries)


def install():
    """Give this process a simulated GPU, for good."""
    if reason := why_unavailable():
        raise RuntimeError(reason)
    # Its ops are replaced too. It loads torch._dynamo, which must see the real `torch.cuda`.
    import torchvision  # noqa: F401

    _load_driver()
    _replace_runtime()
    with warnings.catch_warnings(action="ignore"):  # of overriding kernels
        _libraries.update(_replace_kernels())
    _replace_own_kernels()


def pytest_configure():
    install()
