"""The passes that turn a traced ONNX model into one that a runtime loads quickly.

The library's rewrite rules are not used: one of them drops a `+ 1e-9` as an addition of zero.
"""

from collections.abc import Iterator, Sequence

from onnxscript import ir, optimizer

LOOP_MARKS = "sgg"  # the domain of the nodes that enclose a loop's body until `_build_loops`
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}  # as the second input


def finish(model: ir.Model) -> None:
    """Build the model's loops, fold its constants and remove what has no effect, in place."""
    passes = ir.passes.common
    optimizer.inline(model)
    passes.RemoveUnusedNodesPass()(model)
    _refine_sigmoids(model.graph)
    _build_loops(model.graph)
    # Before folding, so that a weight which several protocols read is rearranged once.
    passes.CommonSubexpressionEliminationPass()(model)
    # A runtime would fold frozen norms and transposed weights at each start, and keep two copies.
    unlimited = {"input_size_limit": 1 << 62, "output_size_limit": 1 << 62}
    optimizer.fold_constants(model, should_fold=_is_worth_folding, **unlimited)
    passes.RemoveUnusedNodesPass()(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.LiftSubgraphInitializersToMainGraphPass()(model)
    passes.DeduplicateInitializersPass()(model)
    _skip_neutral_nodes(model.graph)
    passes.CommonSubexpressionEliminationPass()(model)
    passes.RemoveUnusedNodesPass()(model)
    passes.RemoveUnusedOpsetsPass()(model)
    passes.OutputFixPass()(model)
    passes.NameFixPass()(model)
    # It holds stack traces, with the paths of the machine that exported.
    passes.ClearMetadataAndDocStringPass()(model)


def drop_inner_shapes(graph: ir.Graph) -> None:
    """Leave the shapes between nodes to the runtime. The traced ones assume two rows or more."""
    for node in graph.all_nodes():
        for value in node.outputs:
            if not value.is_graph_output():
                value.type = value.shape = None


def _is_worth_folding(node: ir.Node) -> bool:
    return node.op_type not in ("Expand", "ConstantOfShape", "DequantizeLinear")


def _refine_sigmoids(graph: ir.Graph) -> None:
    """Compute each sigmoid that is no mere gate from `Exp`.

    ONNX Runtime's own is 17% off at -15 and is 0 below -18, which a ratio of scores would show.
    """
    for node in [node for node in graph if node.op_type == "Sigmoid"]:
        (result,) = node.outputs
        if {user.op_type for user in result.consumers()} == {"Mul"}:
            continue
        one = ir.node("Constant", [], {"value": ir.tensor(1, result.dtype)})
        negated = ir.node("Neg", node.inputs)
        odds = ir.node("Exp", negated.outputs)
        total = ir.node("Add", [*odds.outputs, *one.outputs])
        share = ir.node("Reciprocal", total.outputs)
        ir.convenience.replace_nodes_and_values(
            graph, node, [node], [one, negated, odds, total, share], [result], share.outputs
        )


def _skip_neutral_nodes(graph: ir.Graph) -> None:
    """Bypass the nodes that return their first input, such as a division by a deviation of 1."""
    for node in graph.all_nodes():
        if _is_neutral(node) and not node.outputs[0].is_graph_output():
            ir.convenience.replace_all_uses_with(node.outputs[0], node.inputs[0])


def _is_neutral(node: ir.Node) -> bool:
    if node.op_type == "Transpose":
        order = list(node.attributes.get_ints("perm", ()))
        return bool(order) and order == sorted(order)
    if node.op_type not in _NEUTRAL:
        return False
    (first, second), (result,) = node.inputs, node.outputs
    keeps_shape = first.shape is not None and first.shape == result.shape
    if not keeps_shape or first.shape.has_unknown_dim() or second.const_value is None:
        return False
    return bool((second.const_value.numpy() == _NEUTRAL[node.op_type]).all())


def _build_loops(graph: ir.Graph) -> None:
    """Replace each two marks by a Loop, whose body is the nodes that depend on the first mark."""
    for end in [node for node in graph if (node.domain, node.op_type) == (LOOP_MARKS, "End")]:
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
