"""Tracing a module to ONNX: loops, the translations that torch's exporter lacks, and clean-up."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from typing import Any, TypeVar

import torch
from onnxscript import INT64, ir, optimizer
from onnxscript import opset18 as op
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sgg.export.onnx_ops import TRANSLATIONS, Value, onnx_forms, onnx_op
from sgg.ops.replaceable import replaced

Function = TypeVar("Function", bound=Callable[..., Any])

OPSET = 18
_MARKS = "sgg"  # the domain of the nodes that enclose a loop's body until `_build_loops`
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
            f"{_MARKS}::{name}", inputs, dtypes=dtypes, shapes=shapes, version=1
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
    with torch.no_grad(), onnx_forms(), replaced(_FORMS), _quiet():
        with _SymbolicConstants():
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
        _simplify(model)
    for value in model.graph.inputs:
        sizes = enumerate(inputs[value.name].shape)
        value.shape = ir.Shape([axes[value.name].get(axis, size) for axis, size in sizes])
    return model


class _SymbolicConstants(TorchFunctionMode):
    """Lets `Tensor.new_tensor` take symbolic sizes, which it would fix at the example's."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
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


def _simplify(model: ir.Model) -> None:
    passes = ir.passes.common
    optimizer.inline(model)
    passes.RemoveUnusedNodesPass()(model)
    _build_loops(model.graph)
    # Before folding, so that a weight which several protocols read is rearranged once.
    passes.CommonSubexpressionEliminationPass()(model)
    # A runtime would fold frozen norms and transposed weights at each start, and keep two copies.
    unlimited = {"input_size_limit": 1 << 62, "output_size_limit": 1 << 62}
    optimizer.fold_constants(model, should_fold=_is_worth_folding, **unlimited)
    passes.RemoveUnusedNodesPass()(model)
    passes.RemoveUnusedOpsetsPass()(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.LiftSubgraphInitializersToMainGraphPass()(model)
    passes.DeduplicateInitializersPass()(model)
    passes.OutputFixPass()(model)
    passes.NameFixPass()(model)
    # It holds stack traces, with the paths of the machine that exported.
    passes.ClearMetadataAndDocStringPass()(model)


def _is_worth_folding(node: ir.Node) -> bool:
    return node.op_type not in ("Expand", "ConstantOfShape", "DequantizeLinear")


def _build_loops(graph: ir.Graph) -> None:
    """Replace each two marks by a Loop, whose body is the nodes that depend on the first mark."""
    for end in [node for node in graph if (node.domain, node.op_type) == (_MARKS, "End")]:
        begin, order = end.inputs[0].producer(), list(graph)
        varying, inside = set(begin.outputs), []
        for node in order[order.index(begin) + 1 : order.index(end)]:
            if not varying.isdisjoint(read_values([node])):
                inside.append(node)
                varying.update(node.outputs)
        # A body's outputs must be its own values, even where a step leaves one as it was.
        results = [ir.node("Identity", [value]) for value in end.inputs[1:]]
        outputs = [_typed(node.outputs[0], node.inputs[0]) for node in results]
        index, *state = (_typed(ir.Value(), value) for value in begin.outputs)
        ir.convenience.replace_all_uses_with(begin.outputs, [index, *state])
        graph.remove(inside)
        inputs = [index, _typed(ir.Value(), begin.inputs[1]), *state]
        body = ir.Graph(inputs, outputs, nodes=[*inside, *results], name="step")
        built = ir.node("Loop", begin.inputs, {"body": body}, num_outputs=len(state))
        ir.convenience.replace_nodes_and_values(
            graph, end, [begin, end], [built], end.outputs, built.outputs
        )


def _typed(value: ir.Value, like: ir.Value) -> ir.Value:
    value.type, value.shape, value.name = like.type, like.shape, f"{like.name}.step"
    return value


def read_values(nodes: Sequence[ir.Node]) -> Iterator[ir.Value]:
    """Yield the inputs of these nodes, and of the nodes in their subgraphs."""
    for node in nodes:
        yield from (value for value in node.inputs if value is not None)
        for attribute in node.attributes.values():
            if attribute.type == ir.AttributeType.GRAPH:
                yield from read_values(attribute.value)


def _stable_sort(
    values: Value, stable: bool | None = None, dim: int = -1, descending: bool = False
) -> Value:
    # TopK orders equal values by their index, in either direction.
    axis = dim % len(values.shape)
    count = op.Shape(values, start=axis, end=axis + 1)
    return op.TopK(values, count, axis=axis, largest=int(descending))


def _searchsorted(ordered: Value, values: Value, right: bool = False) -> Value:
    """A binary search of a constant vector, as a comparison with every entry may not fit memory."""
    (length,) = ordered.shape
    passed = op.Mul(op.Cast(values, to=INT64.dtype), 0)
    for bit in reversed(range(length.bit_length())):
        tried = op.Min(op.Add(passed, 1 << bit), length)
        entries = op.Gather(ordered, op.Sub(tried, 1))
        passed = op.Where((op.LessOrEqual if right else op.Less)(entries, values), tried, passed)
    return passed


TRANSLATIONS[torch.ops.aten.sort.stable] = _stable_sort
TRANSLATIONS[torch.ops.aten.searchsorted.Tensor] = _searchsorted
