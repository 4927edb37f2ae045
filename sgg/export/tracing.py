"""Tracing a module to ONNX, with loops and with any number of rows."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from typing import Any, TypeVar

import torch
from onnxscript import ir
from onnxscript import opset18 as op
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sgg.export.onnx_ops import TRANSLATIONS, gather_rows, onnx_forms, onnx_op
from sgg.export.passes import LOOP_MARKS, finish
from sgg.ops.replaceable import replaced
from sgg.structures.garbage import paused_gc

Function = TypeVar("Function", bound=Callable[..., Any])

OPSET = 18
_MAX_ROWS = 1 << 30  # so that the bounds of sums and products of sizes fit int64
_FORMS: dict[Callable[..., Any], Callable[..., Any]] = {}


def onnx_form(original: Callable[..., Any]) -> Callable[[Function], Function]:
    """Return a decorator whose function is traced in place of `original`, a `replaceable`."""

    def register(form: Function) -> Function:
        _FORMS[original] = form
        return form

    return register


def many(rows: Tensor) -> Tensor:
    """Return `rows`, whose number depends on the data, to be traced as if it were at least 2.

    The tracer would otherwise ask whether it is 0 or 1. The graph still takes any number.
    """
    torch._check(rows.shape[0] >= 2)
    torch._check(rows.shape[0] <= _MAX_ROWS)
    return rows


@onnx_op(lambda mask: op.Squeeze(op.NonZero(mask), [0]))
def rows_where(mask: Tensor) -> Tensor:
    """Return the positions at which a vector is true, traced as `many`."""
    count = torch.library.get_ctx().new_dynamic_size(min=2, max=_MAX_ROWS)
    return mask.new_empty(count, dtype=torch.int64)


def loop(
    step: Callable[..., Sequence[Tensor]],
    state: Sequence[Tensor],
    count: int | Tensor,
    while_: Callable[..., Tensor] | None = None,
) -> Sequence[Tensor]:
    """Trace an ONNX Loop, and return its last state.

    The body is traced once, between two marks. Unlike the body of `torch.while_loop`, it may
    therefore use any module or tensor, and what does not change is computed outside the loop.

    Args:
        step: maps (index, *state) to the next state, of the same shapes. It writes to no input.
        state: the tensors before the first step.
        count: the most steps, which may be 0.
        while_: maps the state to a bool scalar, which is tested before each step.
    """

    def goes_on(state: Sequence[Tensor]) -> Tensor:
        return torch.ones((), dtype=torch.bool) if while_ is None else while_(*state)

    def mark(name: str, inputs: list[Tensor], like: Sequence[Tensor]) -> Sequence[Tensor]:
        dtypes, shapes = [each.dtype for each in like], [each.shape for each in like]
        return torch.onnx.ops.symbolic_multi_out(
            f"{LOOP_MARKS}::{name}", inputs, dtypes=dtypes, shapes=shapes, version=1
        )

    steps = count if isinstance(count, Tensor) else torch.scalar_tensor(count, dtype=torch.int64)
    index, *before = mark("Begin", [steps, goes_on(state), *state], [steps, *state])
    after = step(index, *before)
    return mark("End", [index, goes_on(after), *after], state)


def trace(module: nn.Module, inputs: Mapping[str, Tensor], axes: Mapping[str, Any]) -> ir.Model:
    """Return `module(inputs)` as an ONNX model, with its constants folded.

    Args:
        module: returns a dict of tensors, whose keys name the outputs.
        inputs: examples, by name.
        axes: for each input, the names of its dynamic axes by position.
    """
    dynamic = {name: dict.fromkeys(axes[name], torch.export.Dim.DYNAMIC) for name in inputs}
    with torch.no_grad(), onnx_forms(), replaced(_FORMS), _quiet(), paused_gc():
        with _Rewrites():
            program = torch.export.export(module, (dict(inputs),), dynamic_shapes=(dynamic,))
        exported = torch.onnx.export(
            program,
            input_names=list(inputs),
            output_names=program.call_spec.out_spec.context,
            opset_version=OPSET,
            custom_translation_table=TRANSLATIONS,
            optimize=False,
            verbose=False,
        )
        assert exported is not None
        model = exported.model
        finish(model)
    for value in model.graph.inputs:
        sizes = enumerate(inputs[value.name].shape)
        value.shape = ir.Shape([axes[value.name].get(axis, size) for axis, size in sizes])
    return model


class _Rewrites(TorchFunctionMode):
    """Traces two methods of a tensor in other forms."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.__getitem__ and getattr(args[1], "dtype", None) is torch.int64:
            return gather_rows(*args)
        # It would fix symbolic sizes at the example's.
        if func is Tensor.new_tensor and _is_symbolic(args[1]):
            return _stacked(args[1], kwargs.get("dtype") or args[0].dtype)
        return func(*args, **kwargs)


def _is_symbolic(values: object) -> bool:
    if isinstance(values, list | tuple):
        return any(map(_is_symbolic, values))
    return isinstance(values, torch.SymInt)


def _stacked(values: Any, dtype: torch.dtype) -> Tensor:
    if isinstance(values, list | tuple):
        return torch.stack([_stacked(each, dtype) for each in values])
    return torch.scalar_tensor(values, dtype=dtype)


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence the exporter, which warns of its own code and prints the graph of a failure."""
    previous = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(previous)
