"""Cut one of Dynamo's graphs into closed functions, with plain Python between them."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from autofuse import _torch
from autofuse._capture import allowed, dynamo
from autofuse._capture.piece import FEWEST_OPERATORS, Piece
from autofuse._capture.refusal import Refusal
from autofuse._errors import summarise
from autofuse._graph.memory import copy_inputs


def dry_run(module: GraphModule, inputs: Sequence[Any]) -> list[int]:
    """A graph that raises halfway through a call cannot be undone, so try it on copies first.

    It returns the positions of the inputs that the graph may write to.
    """
    tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
    for tensor in tensors:
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
        if not is_plain or tensor.layout != torch.strided or not (tensor.is_cpu or tensor.is_cuda):
            raise Refusal("tensor subclasses, sparse tensors and other devices run eagerly")
    gpus = list({tensor.device for tensor in tensors if tensor.is_cuda})
    with torch.no_grad():
        copies = copy_inputs(inputs)
    for position, value in enumerate(inputs):
        if getattr(value, "requires_grad", False):
            copies[position].requires_grad_()
            copies[position] = copies[position] if value.is_leaf else copies[position].clone()
    positions = [i for i, value in enumerate(inputs) if isinstance(value, torch.Tensor)]
    before = versions(copies, positions)
    try:
        with (
            torch.random.fork_rng(gpus),
            torch.set_grad_enabled(torch.is_grad_enabled()),
            torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved),
        ):
            module.forward(*copies)
    except Exception as error:
        raise Refusal(f"Dynamo's graph raises {summarise(error)}") from None
    after = versions(copies, positions)
    return [i for i in positions if before is None or after is None or before[i] != after[i]]


def versions(values: Sequence[Any], positions: Sequence[int]) -> dict[int, int] | None:
    try:
        return {position: values[position]._version for position in positions}
    except RuntimeError:  # inference tensors have none
        return None


def split(module: GraphModule, wrap: Callable[[Piece], Callable[..., Any]]) -> tuple[Any, int]:
    """A function that does what the module does, calling `wrap(piece)` in each piece's place,
    and the number of operators in the module.
    """
    outer = Graph()
    outside: dict[Node, Node] = {}
    pending: list[Node] = []
    wrapped_floats = dynamo.scalar_inputs(module)
    total = 0

    def flush() -> None:
        nonlocal total
        total += _operators(pending)
        if _operators(pending) < FEWEST_OPERATORS:
            outside.update((node, outer.node_copy(node, outside.__getitem__)) for node in pending)
        else:
            piece, arguments, results = _extract(pending)
            call = outer.call_function(wrap(piece), tuple(outside[node] for node in arguments))
            for position, node in enumerate(results):
                outside[node] = outer.call_function(operator.getitem, (call, position))
        pending.clear()

    for node in module.graph.nodes:
        # Python's own arithmetic touches no tensor, so it can run ahead of the pending piece.
        runs_ahead = node.op in ("placeholder", "get_attr") or (
            all(operand in outside for operand in node.all_input_nodes)
            and _is_python_arithmetic(node, wrapped_floats)
        )
        if not runs_ahead and _is_closed(node):
            pending.append(node)
            continue
        if not runs_ahead:
            flush()
        outside[node] = outer.node_copy(node, outside.__getitem__)
    return _function(outer, module)[0], total


def _is_python_arithmetic(node: Node, wrapped_floats: set[Node]) -> bool:
    numbers_only = all(dynamo.is_number(n) or n in wrapped_floats for n in node.all_input_nodes)
    # How Dynamo hands a float back to Python.
    returned = node.target is torch.scalar_tensor and all(u.op == "output" for u in node.users)
    return numbers_only and (dynamo.is_number(node) or returned)


def _is_closed(node: Node) -> bool:
    if node.target in (operator.getitem, operator.setitem, torch.select):
        # As in `trace[self.step] = u[i, j]`, which would pin a number that keeps changing.
        index = node.args[2] if node.target is torch.select else node.args[1]
        parts = index if isinstance(index, tuple) else (index,)
        if any(isinstance(part, Node) and dynamo.is_number(part) for part in parts):
            return False
    if node.op == "call_method":
        return allowed.is_attribute(str(node.target))
    if node.target is getattr:
        return allowed.is_attribute(str(node.args[1]))
    if getattr(node.target, "__name__", None) in allowed.WHOLE_LAYERS and _torch.autocast_dtypes():
        return False
    return node.op == "call_function" and allowed.callable_name(node.target) is not None


def _operators(nodes: Sequence[Node]) -> int:
    """Those that compute. Indexing only makes a view."""
    return sum(
        not dynamo.is_number(node) and node.target not in (operator.getitem, getattr, "size")
        for node in nodes
    )


def _extract(nodes: Sequence[Node]) -> tuple[Piece, list[Node], list[Node]]:
    """The piece, the nodes that are its arguments, and those that are its results."""
    members = set(nodes)
    arguments = list(
        dict.fromkeys(n for node in nodes for n in node.all_input_nodes if n not in members)
    )
    results = [node for node in nodes if not members.issuperset(node.users)]
    graph = Graph()
    # Names by position, so that the text does not depend on what the user called things.
    inner = {node: graph.placeholder(f"x{index}") for index, node in enumerate(arguments)}
    for node in nodes:
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), inner.__getitem__)
        inner[node] = graph.create_node(node.op, node.target, args, kwargs, f"x{len(inner)}")
    graph.output(tuple(inner[node] for node in results))
    function, text = _function(graph, None)
    location = next(filter(None, map(dynamo.user_line, nodes)), None)
    return Piece(function, text, _operators(nodes), location), arguments, results


def _function(graph: Graph, root: GraphModule | None) -> tuple[Callable[..., Any], str]:
    code = graph.python_code(root_module="self")
    namespace = {**code.globals, "self": root}
    text = re.sub(r"def forward\(self(, )?", "def forward(", code.src, count=1)
    exec(compile(text, "<autofuse>", "exec"), namespace)
    return namespace["forward"], text
