"""Record ATen calls twice: on a tape, as eager ran them, and functionalized, as a Graph's nodes."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from autofuse import _torch
from autofuse._capture import advice
from autofuse._capture.aten import check_operator, check_result, functional_overload, tensors_in
from autofuse._capture.functionalize import PARENT, Buffer, Functionalizer, View
from autofuse._capture.refusal import Refusal
from autofuse._graph import codec, effects
from autofuse._graph.graph import CONSTANT, GETITEM, SCALAR, Graph, Node, Ref, Tape, TensorSpec
from autofuse._graph.memory import overlaps_itself, storage_id
from autofuse._graph.operators import (
    base_name,
    is_uninitialised,
    is_view,
    named_arguments,
    overload,
)
from autofuse._graph.rewrite import renumbered

#: Operators in one call, views included.
MAX_OPERATORS = 100_000
#: Elements of one tensor written out in the source.
MAX_CONSTANT_SIZE = 1 << 20

_FILLED = {"zeros": 0, "ones": 1, "empty": 0, "empty_strided": 0, "full": None}
_DRAWS = {"rand": "uniform_", "randn": "normal_"}
# Queries whose answers depend only on metadata. They are not recorded.
_METADATA_QUERIES = ("can_cast", "is_same_size", "promote_types", "result_type")
_SPLITS = ("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes", "unbind")


@dataclass(frozen=True)
class _Record:
    """Attached to each traced tensor: its View, and its node on the tape."""

    view: View
    tape: Ref


class Recorder:
    """`run` is the handler for a dispatch mode, and `finish` returns the Graph."""

    def __init__(self, tensors: Sequence[torch.Tensor] = ()) -> None:
        self._pure = Functionalizer()
        self._tape: list[Node] = []
        self._buffers_on_tape: dict[Buffer, Ref] = {}
        self._scalars: dict[int, Ref] = {}
        self._drawn: list[Ref] = []
        self._input_count = 0
        self._generators: dict[torch.device, torch.Generator] = {}
        self._devices: set[torch.device] = set()
        #: The random tensors that the call draws, in order: the filling method and the spec.
        self.draws: list[tuple[str, TensorSpec]] = []
        self._arguments: list[tuple[Ref, Buffer]] = []
        self.is_differentiable = False
        #: The buffers that operators have written to.
        self.written: set[Buffer] = set()
        for tensor in tensors:
            self.add_input(tensor)

    def add_input(self, tensor: torch.Tensor, is_differentiable: bool = False) -> Buffer:
        self.is_differentiable |= is_differentiable
        if is_differentiable:
            self.keep_dependences()
        self._devices.add(tensor.device)
        self._arguments.append(self._input(tensor, len(self._arguments)))
        return self._arguments[-1][1]

    def keep_dependences(self) -> None:
        self._pure.keep_dependences()

    @staticmethod
    def view(tensor: torch.Tensor) -> View:
        return _record(tensor).view

    @staticmethod
    def knows(tensor: torch.Tensor) -> bool:
        """Whether the tensor is an input, or the result of a recorded operator."""
        return hasattr(tensor, "_autofuse_record")

    def _new_input(self) -> Ref:
        self._input_count += 1
        return Ref(-self._input_count)

    def _input(self, tensor: torch.Tensor, position: int | None) -> tuple[Ref, Buffer]:
        ref = self._new_input()
        view = self._pure.input(ref, TensorSpec.of(tensor), position)
        _attach(tensor, view, ref)
        return ref, view.buffer

    def _on_tape(self, op: str, args: Any, kwargs: dict[str, Any], spec: Any) -> Ref:
        if len(self._tape) >= MAX_OPERATORS:
            raise Refusal(f"one call runs over {MAX_OPERATORS:,} operators", advice.SMALLER)
        args, kwargs = _node_arguments((args, kwargs), lambda tensor: _record(tensor).tape)
        self._tape.append(Node(op, args, kwargs, spec))
        return Ref(len(self._tape) - 1)

    def _new_buffer(self, tensor: torch.Tensor, value: Ref, tape: Ref) -> None:
        """Register a tensor with memory of its own, whose contents are the pure node `value`."""
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            raise Refusal("it makes a sparse, nested or quantised tensor", "Use a dense tensor")
        if tensor.device.type not in ("cpu", "cuda"):
            raise Refusal(
                f"it makes a tensor on the device {tensor.device.type}",
                "Use the CPU or a CUDA device",
            )
        self._devices.add(tensor.device)
        buffer = Buffer(TensorSpec.of(tensor), value)
        self._buffers_on_tape[buffer] = tape
        _attach(tensor, View(buffer), tape)

    @property
    def gpus(self) -> set[torch.device]:
        return {device for device in self._devices if device.type == "cuda"}

    def producer(self, value: Ref) -> Node | None:
        return self._pure.producer(value)

    @property
    def tape(self) -> Sequence[Node]:
        return self._tape

    @property
    def has_dropout(self) -> bool:
        return any(map(effects.draws, self._pure.nodes))

    def declare_scalar(self, position: int) -> None:
        if position not in self._scalars:
            self._scalars[position] = self._new_input()

    def scalar(
        self, position: int, value: float, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        """A 0-d tensor that holds the run-time scalar at `position`."""
        self.declare_scalar(position)
        tensor = torch.scalar_tensor(value, dtype=dtype, device=device)
        args, spec = (self._scalars[position],), TensorSpec.of(tensor)
        kwargs = {"dtype": dtype, "device": torch.device(device.type)}
        pure = self._pure.add(SCALAR, args, spec, **kwargs)
        self._new_buffer(tensor, pure, self._on_tape(SCALAR, args, kwargs, spec))
        return tensor

    def run(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run one ATen operator, and record it."""
        op = str(function)
        name = base_name(op)
        if name in _METADATA_QUERIES:
            return function(*args, **kwargs)
        if name in ("lift_fresh", "lift"):
            return self._constant(args[0])
        if name == "_conj" and isinstance(args[0], complex):  # the gradient of `1j * u`
            options = {"dtype": torch.complex128, "device": torch.device("cpu")}
            return self._operator(overload(SCALAR), (args[0].conjugate(),), options)
        if name.removesuffix("_like") in _DRAWS and kwargs.get("generator") is None:
            return self._draw(name, args, kwargs)
        if (
            name == "as_strided_"
            and self.view(args[0]).buffer.input is None
            and _moves_nothing(*args)
        ):
            return function(*args, **kwargs)
        check_operator(function, args, kwargs)
        call = Node(op, args, kwargs, ())
        if effects.running_statistics(call):
            return self._batch_norm(function, args)
        if not effects.draws(call):
            return self._operator(function, args, kwargs)
        with effects.restoring(effects.generators_on(args[0].device)):
            return self._operator(function, args, kwargs)

    def _operator(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        op = str(function)
        name = base_name(op)
        if name in ("squeeze_", "unsqueeze_", "t_", "transpose_"):
            return self._view_in_place(function, args, kwargs)
        if _torch.schema(function).is_mutable:
            return self._mutation(function, args, kwargs)
        result = function(*args, **kwargs)
        check_result(function, args, kwargs, result)
        if name in _SPLITS:
            self._split(name, args, kwargs, result)
        elif is_view(op) or name == "_unsafe_view":
            self._viewed(op, args, kwargs, result)
        else:
            self._computed(op, args, kwargs, result)
            # Zero it, so that candidates agree on elements that are never written.
            if is_uninitialised(op):
                self._on_tape("aten.zero_.default", (result.zero_(),), {}, TensorSpec.of(result))
        return result

    def _constant(self, tensor: torch.Tensor) -> torch.Tensor:
        if not hasattr(tensor, "_autofuse_record"):
            if tensor.numel() > MAX_CONSTANT_SIZE:
                cause = f"it makes a tensor from over {MAX_CONSTANT_SIZE:,} Python numbers"
                raise Refusal(cause, advice.PASS_IN)
            args, spec = (tuple(tensor.flatten().tolist()),), TensorSpec.of(tensor)
            # Eager makes the tensor anew on every call, and may go on to change it.
            kept = self._on_tape(CONSTANT, args, {}, spec)
            tape = self._on_tape("aten.clone.default", (kept,), {}, spec)
            self._new_buffer(tensor, self._pure.add(CONSTANT, args, spec), tape)
        return tensor

    def _draw(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
        """Record `rand` or `randn` as an input of the Graph, drawn before the Graph runs."""
        if self.has_dropout:
            raise Refusal(
                f"it draws random numbers with `{name}` after dropout", "Draw them before it"
            )
        options = {key: value for key, value in kwargs.items() if key != "generator"}
        tensor = (torch.empty_like if name.endswith("_like") else torch.empty)(*args, **options)
        method = _DRAWS[name.removesuffix("_like")]
        generator = self._generators.setdefault(tensor.device, torch.Generator(tensor.device))
        getattr(tensor, method)(generator=generator)
        ref, buffer = self._input(tensor, None)
        self._drawn.append(ref)
        self.draws.append((method, buffer.spec))
        self._new_buffer(tensor, ref, self._on_tape("aten.clone.default", (ref,), {}, buffer.spec))
        return tensor

    def _viewed(self, op: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if not isinstance(result, torch.Tensor) or len(list(tensors_in((args, kwargs)))) != 1:
            raise Refusal(f"the view `{base_name(op)}` cannot be traced", "Use slices instead")
        spec = TensorSpec.of(result)
        step = Node(op, *_node_arguments((args, kwargs), lambda _: PARENT), spec)  # type: ignore[call-arg]
        _attach(result, self.view(args[0]).through(step), self._on_tape(op, args, kwargs, spec))

    def _view_in_place(self, function: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor:
        if self.view(args[0]).buffer.input is not None:
            raise Refusal("it changes the shape of an argument in place", "Drop the trailing `_`")
        result = function(*args, **kwargs)
        self._viewed(functional_overload(function), args, kwargs, result)
        return result

    def _split(self, name: str, args: Any, kwargs: dict[str, Any], pieces: Any) -> None:
        """Record the pieces of `split` or `unbind` as separate slices."""
        rest = args[1:] if name == "unbind" else args[2:]
        dim = rest[0] if rest else kwargs.get("dim", 0)
        start = 0
        for index, piece in enumerate(pieces):
            if name == "unbind":
                self._viewed("aten.select.int", (args[0], dim, index), {}, piece)
            else:
                stop = start + piece.shape[dim]
                self._viewed("aten.slice.Tensor", (args[0], dim, start, stop), {}, piece)
                start = stop

    def _computed(self, op: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        results = list(result) if isinstance(result, (tuple, list)) else [result]
        storages = [storage_id(item) for item in tensors_in(results)]
        # A backward operator returns None for an unwanted gradient, and attention returns integers.
        plain: Any = (torch.Tensor, type(None), *([int] if effects.is_attention(op) else []))
        if not storages or not all(isinstance(item, plain) for item in results):
            raise Refusal(f"`{base_name(op)}` returns something other than tensors")
        operands = {storage_id(tensor) for tensor in tensors_in((args, kwargs))}
        if len(set(storages) - operands) < len(storages):
            raise Refusal(f"`{base_name(op)}` returns an alias that its schema does not declare")
        specs = tuple(TensorSpec.of(item) if torch.is_tensor(item) else None for item in results)
        if isinstance(result, torch.Tensor):
            value = self._pure_value(op, args, kwargs, specs[0])
            self._new_buffer(result, value, self._on_tape(op, args, kwargs, specs[0]))
            return
        value = self._pure_value(op, args, kwargs, specs)
        self._add_results(results, value, self._on_tape(op, args, kwargs, specs))

    def _add_results(self, results: Sequence[Any], value: Ref, tape: Ref) -> None:
        """Register each tensor that an operator with several results has returned."""
        unset = effects.unset_results(self._tape[tape.index])
        for position, item in enumerate(results):
            if isinstance(item, torch.Tensor):
                spec = TensorSpec.of(item)
                if position in unset:
                    selected = self._pure.full(spec, 0)
                else:
                    selected = self._pure.add(GETITEM, (value, position), spec)
                self._new_buffer(item, selected, self._on_tape(GETITEM, (tape, position), {}, spec))

    def _batch_norm(self, function: Any, args: tuple[Any, ...]) -> Any:
        """Record batch normalisation in training mode, which writes to its running statistics."""
        statistics, op = args[3:5], effects.BATCH_NORMS[str(function)]
        is_whole = all(tensor is not None for tensor in statistics)
        if not is_whole or not hasattr(torch.ops.aten, base_name(op)):
            raise Refusal("it runs batch normalisation in training mode", advice.MOVE_OUT)
        pure_args = args if "native" in op else (*args[:5], *args[6:])  # without `training`
        specs = tuple(map(TensorSpec.of, overload(op)(*pure_args)))
        value = self._pure_value(op, pure_args, {}, specs)
        results = function(*args)
        tape = self._on_tape(str(function), args, {}, tuple(map(TensorSpec.of, results)))
        self._add_results(results, value, tape)
        for position, tensor in enumerate(statistics, len(specs) - 2):
            updated = self._pure.add(GETITEM, (value, position), specs[position])
            self._pure.write(self.view(tensor), updated)
            self.written.add(self.view(tensor).buffer)
        return results

    def _pure_value(self, op: str, args: Any, kwargs: dict[str, Any], spec: Any) -> Ref:
        """Add the pure nodes for an operator that mutates nothing."""
        name = base_name(op).removeprefix("new_").removesuffix("_like")
        if name in _FILLED:
            return self._pure.full(spec, args[-1] if name == "full" else _FILLED[name])
        if name in ("slice_backward", "select_backward"):
            zeros, part = self._pure.full(spec, 0), self._pure.read(self.view(args[0]))
            scatter = op.replace("_backward", "_scatter")
            return self._pure.add(scatter, (zeros, part, *args[2:]), spec)
        if op == SCALAR or (name == "_to_copy" and not torch.is_tensor(args[0])):  # from vmap
            return self._pure.full(spec, args[0])
        if op == "aten.bernoulli.p":
            return self._mask(TensorSpec.of(args[0]), args[1])

        def read(tensor: torch.Tensor) -> Ref:
            value = self._pure.read(self.view(tensor))
            producer = self._pure.producer(value)
            if name in ("index", "index_put", "_to_copy") and producer and producer.op == CONSTANT:
                # Eager copies a list of indices to the GPU on every call. The Graph keeps it there.
                return self._pure.converted(value, tensor.dtype, spec.device)
            return value

        args, kwargs = _node_arguments((args, kwargs), read)
        return self._pure.add(op, args, spec, **kwargs)

    def _mask(self, spec: TensorSpec, probability: float) -> Ref:
        """A dropout mask with this layout.

        `bernoulli_` fills a tensor in memory order, and a Graph does not fix the strides of an
        intermediate. So the mask is drawn contiguously and then permuted.
        """
        order = sorted(range(len(spec.shape)), key=lambda axis: -spec.stride[axis])
        shape = tuple(spec.shape[axis] for axis in order)
        dense = dataclasses.replace(
            spec, shape=shape, stride=torch.empty(shape, device="meta").stride()
        )
        mask = self._pure.add("aten.bernoulli.p", (self._pure.full(dense, 0), probability), dense)
        back = tuple(map(order.index, range(len(order))))
        return self._pure.add("aten.permute.default", (mask, back), spec)

    def _mutation(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Record an in-place or `out=` operator as its pure form and a write."""
        op, name = str(function), base_name(str(function))
        written = _torch.written_parameters(function)
        target = kwargs.get(written[0].name) if written[0].kwarg_only else args[0]
        if len(written) != 1 or not isinstance(target, torch.Tensor):
            raise Refusal(f"`{name}` changes several tensors", advice.OUT_OF_PLACE)
        view = self.view(target)
        if overlaps_itself(view.spec) or overlaps_itself(view.buffer.spec):
            raise Refusal(
                "it writes to a tensor whose elements share memory", "`.clone()` it first"
            )
        if name == "copy_" or op == "aten.fill_.Tensor":
            value = self._pure.read(self.view(args[1]))
        elif name in ("fill_", "zero_"):
            value = self._pure.full(view.spec, args[1] if name == "fill_" else 0)
        else:
            pure_op = functional_overload(function)
            if pure_op == "aten.bernoulli.p":  # only the form that mutates has a default
                args = (args[0], named_arguments(Node(op, args, kwargs, ()))["p"])
            pure_kwargs = {key: item for key, item in kwargs.items() if key != written[0].name}
            spec = TensorSpec.of(overload(pure_op)(*args, **pure_kwargs))
            retyped = written[0].kwarg_only and spec.dtype != target.dtype
            if retyped or spec.shape != view.spec.shape:
                cause = f"`{name}` writes to a tensor of another shape or dtype"
                raise Refusal(cause, advice.OUT_OF_PLACE)
            value = self._pure_value(pure_op, args, pure_kwargs, spec)
        result = function(*args, **kwargs)
        self._pure.write(view, value)
        self.written.add(view.buffer)
        self._on_tape(op, args, kwargs, view.spec)
        return result

    def finish(self, outputs: Sequence[Buffer], unused: Collection[Buffer] = ()) -> Graph:
        """The Graph. Its inputs are the call's tensors, the run-time scalars, then the random
        tensors.

        It leaves out the `unused` inputs, of which the call has only taken views.
        """
        arguments = [pair for pair in self._arguments if pair[1] not in unused]
        refs, writes = self._pure.results(outputs, [buffer for _, buffer in arguments])
        scalars = [ref for _, ref in sorted(self._scalars.items())]
        inputs = [*(ref for ref, _ in arguments), *scalars, *self._drawn]
        drawing = [Ref(i) for i, node in enumerate(self._pure.nodes) if effects.draws(node)]
        live = _needed(self._pure.nodes, [*refs, *(write.value for write in writes), *drawing])
        nodes, number = renumbered({Ref(i): self._pure.nodes[i] for i in live}, inputs)
        dropped = {ref for ref, buffer in self._arguments if buffer in unused}
        for index, node in enumerate(self._tape):
            if not dropped.isdisjoint(node.refs()):
                dropped.add(Ref(index))
        taped = {Ref(i): node for i, node in enumerate(self._tape) if Ref(i) not in dropped}
        tape, tape_number = renumbered(taped, inputs)
        return Graph(
            inputs=tuple(None if ref in scalars else self._pure.spec(ref) for ref in inputs),
            nodes=nodes,
            outputs=tuple(number[ref] for ref in refs),
            writes=tuple(dataclasses.replace(w, value=number[w.value]) for w in writes),
            tape=Tape(tape, tuple(tape_number[self._buffers_on_tape[b]] for b in outputs)),
        )


def _moves_nothing(
    tensor: torch.Tensor, shape: Sequence[int], stride: Sequence[int], offset: int | None = None
) -> bool:
    """Whether `as_strided_` leaves every element in place, as after pooling to one element."""
    if tuple(shape) != tensor.shape or offset not in (None, tensor.storage_offset()):
        return False
    steps = zip(shape, stride, tensor.stride(), strict=True)
    return all(size == 1 or new == old for size, new, old in steps)


def _attach(tensor: torch.Tensor, view: View, tape: Ref) -> None:
    # Stored on the tensor, because a table would keep every intermediate alive.
    tensor._autofuse_record = _Record(view, tape)  # type: ignore[attr-defined]


def _record(tensor: torch.Tensor) -> _Record:
    if not hasattr(tensor, "_autofuse_record"):
        raise Refusal("it uses a tensor whose origin was not traced", "Pass it as an argument")
    return tensor._autofuse_record


def _node_arguments(value: Any, ref_of: Any) -> Any:
    """An operator's arguments as a Node holds them: Refs for tensors, and tuples for lists."""
    if isinstance(value, torch.Tensor):
        return ref_of(value)
    if isinstance(value, (tuple, list)):
        return tuple(_node_arguments(item, ref_of) for item in value)
    if isinstance(value, dict):
        return {name: _node_arguments(item, ref_of) for name, item in value.items()}
    if isinstance(value, torch.device):
        return torch.device(value.type)
    try:
        codec.encode(value)
    except codec.NotPlain as error:
        raise Refusal(f"it passes a {error} to an operator") from None
    return value


def _needed(nodes: Sequence[Node], results: Sequence[Ref]) -> list[int]:
    """The positions of the nodes that the results depend on."""
    live = {ref.index for ref in results}
    for index in reversed(range(len(nodes))):
        if index in live:
            live.update(ref.index for ref in nodes[index].refs())
    return sorted(index for index in live if index >= 0)
