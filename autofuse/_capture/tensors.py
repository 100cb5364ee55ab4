"""Run torch's functions for the tracer, on copies, and record their operators.

The copies are real tensors, so shapes, strides and exceptions are exactly eager's. Only a DTensor's
has no data.
"""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch

from autofuse import _torch
from autofuse._capture import advice, library, objects
from autofuse._capture.aten import repeat_interleave, tensors_in
from autofuse._capture.containers import List
from autofuse._capture.lifting import call_with_symbols
from autofuse._capture.primitives import NULL
from autofuse._capture.program import is_constant, shares_memory
from autofuse._capture.purify import Buffer
from autofuse._capture.recorder import Recorder
from autofuse._capture.refusal import LOOP, Refusal, Split
from autofuse._capture.state import State, is_tuple
from autofuse._capture.values import Array, Object, Symbol, Tensor, leaves, mapped, real
from autofuse._errors import summarise
from autofuse._graph import effects
from autofuse._graph.analysis import checks_values, is_inexact
from autofuse._graph.graph import Node, Ref, TensorSpec
from autofuse._graph.memory import copy_inputs, may_overlap
from autofuse._graph.operators import evaluate, is_view

_BASIC_INDICES = (int, np.int64, np.int32, slice, type(None), type(...))
_TAKE_ARRAYS = library.words(
    "__getitem__ __setitem__ as_tensor asarray from_numpy new_tensor tensor"
)
_PLAIN_ARGUMENTS = "Pass only tensors, numbers, and lists or tuples of those"
_FACTORIES = library.words("arange empty linspace new_empty new_zeros ones zeros")


@dataclass
class Input:
    stand_in: Tensor
    ref: Ref
    is_differentiable: bool
    #: When an operator first computed on it, and first wrote to it.
    used_at: int | None = None
    written_at: int | None = None


class _Redirect(NamedTuple):
    """How torch would call an object's `__torch_function__`."""

    function: Any
    args: Any
    kwargs: Any


class _Overriding:
    def __init__(self, stand_in: Any) -> None:
        self.stand_in = stand_in

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _Redirect(function, tuple(args), kwargs or {})


class Tensors:
    def __init__(self, state: State, perturbs: bool) -> None:
        """With `perturbs`, the copies get other values."""
        self._state, self._perturbs = state, perturbs
        self.recorder = Recorder()
        self.inputs: dict[Buffer, Input] = {}
        #: The steps whose values are the Graph's run-time scalars.
        self.scalars: list[Ref] = []
        #: Results that must be computed even if nothing reads them, since computing may raise.
        self.checked: list[Buffer] = []
        self.operators = 0
        self.has_asked_for_gradients = False
        #: In a loop's body: whether all branches on data so far go as they were traced.
        self.condition: Tensor | None = None
        #: The labels of the numbers that are run-time scalars.
        self.lifted: set[str] = set()
        #: The members of Tensor that it has used and that a base class holds. One step guards all.
        self.inherited: set[str] = set()
        self.grad_enabled = torch.is_grad_enabled()
        #: When the first operator ran since the call switched to another grad mode.
        self._switched_at: int | None = None
        self._is_inference = torch.is_inference_mode_enabled()
        #: The arrays from outside, by their steps: when each was first read, and its copy.
        self._arrays: dict[Ref, tuple[int, np.ndarray | None]] = {}
        #: Tensors on the memory of an array: when each was made, the array and its bytes then.
        self.borrowed: dict[Buffer, tuple[int, np.ndarray, bytes]] = {}
        self._mode = _torch.dispatch_mode(self._run_operator)
        self._computed_on: set[int] = set()
        self._is_recording = True
        # Kept as well as raised, because torch's C++ swallows some exceptions.
        self._refusal: Refusal | None = None

    def example(self, tensor: Tensor) -> torch.Tensor:
        if tensor.example is None and _torch.copied_view(real(tensor)):
            tensor.example = self._view_again(tensor)
        if tensor.example is None:
            assert tensor.ref is not None
            original = real(tensor)
            with _torch.tuning_state():
                copy = self._copy(original)
            needs = _torch.needs_gradient(original)
            needs |= tensor.label in self._state.hints.differentiable and is_inexact(copy.dtype)
            is_differentiable = needs and torch.is_grad_enabled()
            with _torch.without_transforms():
                copy = (
                    _torch.with_history(copy) if is_differentiable else copy.requires_grad_(needs)
                )
            buffer = self.recorder.add_input(copy, is_differentiable)
            tensor.example, self.inputs[buffer] = copy, Input(tensor, tensor.ref, is_differentiable)
            if is_differentiable and _torch.saves_through_hooks():
                cause = "it runs under hooks on saved tensors, as with `checkpoint`"
                raise Split(cause, "Upgrade to torch 2.8 or later", at=0)
        return tensor.example

    def _view_again(self, tensor: Tensor) -> torch.Tensor:
        """From its base, so that it sees the writes to that, and passes on its own."""
        state = self._state
        view = state.program.add("copied_view", tensor.ref)
        base = state.read(f"the base of {tensor.label}", "item", view, 0)
        require_plain_tensor(base)
        step = state.program.add("item", view, 1)
        state.program.check("call", state.operand(repr), step)
        example = self.example(base)
        with torch.inference_mode(False), self._mode:
            return evaluate(state.program[step], [example], example.device)

    def _copy(self, original: torch.Tensor) -> torch.Tensor:
        state = self._state
        if _torch.is_dtensor(original):  # no rank has room for the whole of it
            state.fake_mode = state.fake_mode or _torch.fake_mode()
            options: Any = {"dtype": original.dtype, "device": original.device}
            with state.fake_mode:
                return torch.empty_strided(original.shape, original.stride(), **options)
        (copy,) = copy_inputs([_torch.first_sample(original)])
        if self._perturbs and copy.is_floating_point():
            copy.as_strided((TensorSpec.of(copy).span,), (1,)).mul_(1.0625).add_(0.03125)
        return copy

    def take_in(self, tensor: Tensor) -> None:
        """Makes it an input of the Graph, even if no operator uses it."""
        taken = self.inputs[Recorder.view(self.example(tensor)).buffer]
        taken.used_at = taken.used_at or 0

    def require(self, test: Tensor, outcome: bool) -> None:
        holds = self.example(self.call(torch.clone if outcome else torch.logical_not, (test,), {}))
        with torch.inference_mode(False), self._mode:
            self._add_condition(holds)

    def _add_condition(self, holds: torch.Tensor) -> None:
        """Operators must be being recorded."""
        both = holds if self.condition is None else holds & self.example(self.condition)
        self.condition = Tensor(self._state, example=both)

    def member(self, name: str) -> Any:
        """Of the class Tensor, guarded against being replaced. None if it has no such member."""
        state, member = self._state, getattr(torch.Tensor, name, None)
        if name not in vars(torch.Tensor):
            self.inherited.add(name)
            return member
        state.program.add("same", state.program.add("attribute", state.operand(torch.Tensor), name))
        if not library.is_torchs_own(member):
            raise Split(
                f"`Tensor.{name}` has been replaced", "Call your version as a plain function"
            )
        return member

    def note_read(self, array: Array) -> None:
        self._arrays.setdefault(array.ref, (self._state.clock, None))

    def contents(self, array: Array) -> np.ndarray:
        """A small array from outside, as a constant."""
        self.note_read(array)
        state, (clock, copy) = self._state, self._arrays[array.ref]
        if copy is None:
            contents = state.read(f"{array.label}[:]", "array_contents", array.ref)
            if contents is None or not is_constant(contents):
                cause = f"`{array.label}` is a NumPy array that is large or keeps changing"
                raise Split(cause, advice.CONVERT_ARRAY)
            copy = real(array).copy(order="K")
            copy.flags.writeable = False
            self._arrays[array.ref] = (clock, copy)
            state.births[id(copy)] = (state.clock, copy)
        return copy

    def index(self, function: Callable[..., Any], tensor: Tensor, key: Any, *value: Any) -> Any:
        """`tensor[key]`. At an index that changes, each call takes the view and passes that in."""
        state, parts = self._state, key if type(key) is tuple else (key,)
        moving = [
            symbol
            for part in parts
            for symbol in leaves(part)
            if type(symbol) is Symbol
            # A bound is taken as a constant at first, since it may set the shape.
            and (hasattr(real(part), "__index__") or symbol.labels & state.hints.unpinnable)
        ]
        # Anything else makes a copy.
        is_basic = all(type(real(part)) in _BASIC_INDICES for part in parts)
        is_plain = all(type(leaf) is Symbol or is_constant(leaf) for leaf in leaves(key))
        if not (moving and is_basic and is_plain) or (base := self._on_host(tensor, parts)) is None:
            return self.call(function, (tensor, key, *value), {})
        self._require_ambient_grad_mode([state.program[base]])
        view = state.read(f"{tensor.label}[...]", "item", base, state.operand(key))
        if any(type(part) is slice or type(real(part)) is slice for part in parts):
            label = f"the shape of {view.label}"
            state.pin(
                Symbol(state, state.program.add("attribute", view.ref, "shape"), frozenset([label]))
            )
        return self.call(function, (view, ..., *value), {}) if value else view

    def _on_host(self, tensor: Tensor, key: Sequence[Any] | None = None) -> Ref | None:
        """The step that gives a tensor from outside, or a view of one, before the graph runs."""
        if tensor.ref:
            parts = key and tuple(real(part) for part in key)
            return tensor.ref if _torch.gives_true_view(real(tensor), parts) else None
        view = Recorder.view(self.example(tensor))
        if view.buffer not in self.inputs:
            return None
        if not _torch.gives_true_view(real(self.inputs[view.buffer].stand_in)):
            return None
        ref = self.inputs[view.buffer].ref
        for step in view.chain:
            ref = self._state.program.add("view", ref, step)
        return ref

    def data(self, tensor: Tensor) -> Any:
        """`tensor.data`, which unlike `detach` has a version counter of its own."""
        if (ref := self._on_host(tensor)) is None:
            return self.call(torch.Tensor.detach, (tensor,), {})
        return self._state.read(f"{tensor.label}.data", "attribute", ref, "data")

    def _require_ambient_grad_mode(self, tensors: list[torch.Tensor]) -> None:
        """A Graph runs in one grad mode: that in which its guards run."""
        if self.grad_enabled == torch.is_grad_enabled():
            self._switched_at = None
            return
        self._switched_at = self._switched_at or self._state.clock
        if any(tensor.requires_grad for tensor in tensors):
            raise Split(
                "it switches gradients on or off",
                "Switch them outside the decorated function, or use `.detach()`",
                at=self._switched_at,
                runs_instruction=False,
            )

    def call(self, function: Any, args: Any, kwargs: dict[str, Any], name: str = "") -> Any:
        name = name or function.__name__
        sizes = (
            (each for each in leaves(args) if type(each) is Symbol) if name in _FACTORIES else ()
        )
        if any(each.labels & self._state.hints.counts for each in sizes):
            raise Split(f"{LOOP}, and its length sets the size of a tensor")
        stand_ins: dict[int, Tensor] = {}
        overriding: list[Object] = []
        arrays: list[tuple[Any, np.ndarray]] = []

        def to_example(value: Any) -> Any:
            if isinstance(value, Tensor):
                stand_ins[id(self.example(value))] = value
                return value.example
            if isinstance(value, List) and value.kind is list:
                return mapped(to_example, value.items)
            if isinstance(value, (Array, np.ndarray)) and name in _TAKE_ARRAYS:
                array = self.contents(value) if isinstance(value, Array) else value
                if min(real(value).strides, default=0) >= 0:
                    arrays.append((array, array.copy(order="K")))
                    return arrays[-1][1]
            elif isinstance(value, Object):
                return self._object_argument(value, overriding, to_example)
            elif type(value) is Symbol and value.tensor is not None:
                self.example(value.tensor)  # now, while no operator is being recorded
                return value
            elif type(value) is Symbol or is_constant(value) or library.is_builtin_class(value):
                return value
            elif is_tuple(value):
                return mapped(to_example, tuple(value))
            if isinstance(value, (Array, np.ndarray)):
                raise Split("it passes a NumPy array to a tensor operation", advice.CONVERT_ARRAY)
            raise Split(f"it passes a {type(real(value)).__name__} to `{name}`", _PLAIN_ARGUMENTS)

        def to_stand_in(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return stand_ins.setdefault(id(value), Tensor(self._state, example=value))
            if is_tuple(value):
                return type(value)(mapped(to_stand_in, tuple(value)))
            return value.stand_in if type(value) is _Overriding else value

        args, kwargs = mapped(to_example, (tuple(args), kwargs))
        if overriding:
            return self._override(function, args, kwargs, overriding, to_stand_in)
        if name not in library.METADATA:
            self._require_ambient_grad_mode(list(tensors_in((args, kwargs))))
        result = self._record(function, name, args, kwargs)
        for array, copy in arrays:
            if isinstance(result, torch.Tensor) and result.is_cpu and shares_memory(result, copy):
                if not array.flags.writeable or array.strides != copy.strides:
                    raise Split(f"`{name}` shares memory with a NumPy array", advice.CONVERT_ARRAY)
                record = (self._state.clock, array, array.tobytes())
                self.borrowed[Recorder.view(result).buffer] = record
        self.check_borrowed()
        return mapped(to_stand_in, result)

    def _object_argument(self, value: Object, overriding: list[Object], convert: Any) -> Any:
        state = self._state
        require_plain_tensor(value)
        if objects.special_method(state, value, "__torch_function__") is not NULL:
            overriding.append(value)
            return _Overriding(value)
        if (inner := objects.base_value(state, value)) is NULL:
            raise Split(f"it passes a {value.kind.__name__} to torch", _PLAIN_ARGUMENTS)
        return mapped(convert, inner)

    def _override(
        self, function: Any, args: Any, kwargs: Any, overriding: list[Object], to_stand_in: Any
    ) -> Any:
        state, first = self._state, overriding[0]
        hidden = mapped(lambda v: _Overriding(v) if type(v) is Symbol else v, (args, kwargs))
        try:
            redirect = function(*hidden[0], **hidden[1])
        except Exception:
            redirect = None
        if type(redirect) is not _Redirect or not library.kind_of(redirect.function):
            cause = f"it passes a {first.kind.__name__} to `{function.__name__}`"
            raise Split(cause, _PLAIN_ARGUMENTS)
        if any(each.cls is not first.cls for each in overriding):
            raise Split("it mixes classes that have a `__torch_function__`", _PLAIN_ARGUMENTS)
        args, kwargs = mapped(to_stand_in, (redirect.args, redirect.kwargs))
        method = objects.special_method(state, first, "__torch_function__")
        result = state.call(method, redirect.function, (first.cls,), args, *[kwargs] * bool(kwargs))
        is_operator = function.__name__[:2] == "__" and not isinstance(function, FunctionType)
        if result is NotImplemented and not is_operator:
            cause = f"`{first.kind.__name__}.__torch_function__` returns NotImplemented"
            raise Split(cause, _PLAIN_ARGUMENTS)
        return result

    def _record(self, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name in library.WHOLE_LAYERS and _torch.autocast_dtypes():
            raise Split(
                "it runs an attention layer's fast path under autocast", "Switch autocast off"
            )
        if "attention" in name or name in library.WHOLE_LAYERS:
            self._state.program.check("attention_kernels")
        if name == "requires_grad":
            self.has_asked_for_gradients = True
            if _torch.are_transforms_active():
                raise Split("it reads `requires_grad` under torch.func", advice.PASS_IN)
        if name == "repeat_interleave" and args:
            function = repeat_interleave
        self._computed_on.clear()
        self._state.is_midway = True
        try:
            # Inference mode would hide the decompositions that every other call goes through.
            with (
                _torch.without_transforms(),
                torch.inference_mode(False),
                torch.set_grad_enabled(self.grad_enabled),
                self._mode,
            ):
                result = call_with_symbols(function, args, kwargs, self._lift)
        except Exception as error:
            if not self._refusal:
                cause = f"it raised {summarise(error)}"
                raise Split(cause, advice.AVOID_ERROR, is_error=True) from None
        if refusal := self._refusal:
            remedy = refusal.advice or advice.MOVE_OUT
            raise Split(refusal.cause, remedy, shape_varies=refusal.shape_varies)
        if name in library.METADATA or result is NotImplemented:
            return result
        returned = list(tensors_in(result))
        for tensor in returned:
            if not Recorder.knows(tensor):
                raise Split(f"`{name}` makes a tensor in an untraceable way", advice.PASS_IN)
            if (
                tensor.requires_grad
                and Recorder.view(tensor).buffer not in self.inputs
                and tensor.is_leaf
            ):
                raise Split("it makes a leaf tensor that needs gradients", advice.PASS_IN)
        # A tensor that goes in and reaches no operator had something else read from it.
        read = args[:1] if name in library.LIKE_ANOTHER else (args[name == "new_tensor" :], kwargs)
        accounted_for = self._computed_on | set(map(id, returned))
        if any(id(each) not in accounted_for and each.numel() for each in tensors_in(read)):
            raise Split(
                f"`{name.strip('_')}` reads a tensor's value into Python",
                "Join tensors with `torch.stack`, and give sizes as Python integers",
            )
        if len(self.recorder.gpus) > 1:
            raise Split("it uses several GPUs", advice.ONE_GPU)
        return result

    def _run_operator(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._is_recording or function.namespace == "prim":  # a fake tensor's `.device`
            return function(*args, **kwargs)
        operands, clock = list(tensors_in((args, kwargs))), self._state.clock
        self._computed_on.update(map(id, operands))
        try:
            # Tracing and checking dropout rewinds the generators that all threads share.
            is_dropout = effects.draws(Node(str(function), args, kwargs, ()))
            if is_dropout and not self._state.program.check("is_only_thread"):
                raise Refusal(
                    "it uses dropout while another thread may draw random numbers",
                    "Multiply by a mask from `torch.rand` instead",
                )
            fake_mode = "lift" not in str(function) and self._state.fake_mode  # constants keep data
            with _torch.without_function_modes(), fake_mode or contextlib.nullcontext():
                result = self.recorder.run(function, args, kwargs)
            buffers = [Recorder.view(each).buffer for each in operands]
            if not is_view(str(function)):
                self.operators += 1
                for each in filter(None, map(self.inputs.get, buffers)):
                    each.used_at = clock if each.used_at is None else each.used_at
            for buffer in self.recorder.written.intersection(buffers).intersection(self.inputs):
                self._note_write(self.inputs[buffer])
        except Refusal as refusal:
            self._refusal = self._refusal or refusal
            raise
        if isinstance(result, torch.Tensor):
            node = Node(str(function), args, kwargs, TensorSpec.of(result))
            if checks_values(node) and result.is_cuda and self.condition is not None:
                # The Graph runs to its end whichever way the branch goes, and a GPU cannot recover.
                self._refusal = Refusal(
                    "it indexes with a tensor after a branch on data", "Index before the branch"
                )
            if checks_values(node) and Recorder.view(result).buffer not in self.inputs:
                self.checked.append(Recorder.view(result).buffer)
        return result

    def _note_write(self, written: Input) -> None:
        if real(written.stand_in).is_inference() and not self._is_inference:
            raise Refusal(
                "it writes to an inference tensor outside inference mode", advice.OUT_OF_PLACE
            )
        if written.is_differentiable and _torch.is_leaf_or_its_view(real(written.stand_in)):
            raise Refusal("it writes to a leaf that needs gradients", advice.OUT_OF_PLACE)
        if written.written_at is None:
            written.written_at = self._state.clock

    def _lift(self, symbol: Symbol, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        program = self._state.program
        if symbol.tensor is not None:
            number = self.example(symbol.tensor)
            if dtype not in (torch.float64, torch.complex128):  # some operators raise on overflow
                self._add_condition(~(number.abs() > torch.finfo(dtype).max))
            return number.to(device, dtype)
        self.lifted |= symbol.labels
        if dtype.is_complex:
            parts = (program.add("attribute", symbol.ref, part) for part in ("real", "imag"))
            symbols = [Symbol(self._state, ref, symbol.labels) for ref in parts]
            return torch.complex(
                *(self._lift(s, _torch.real_dtype(dtype), device) for s in symbols)
            )
        ref = symbol.ref
        if type(symbol.value) is not float:
            ref = program.add("call", self._state.operand(float), ref)
        self.scalars += [ref] * (ref not in self.scalars)
        self._is_recording = False
        try:
            return self.recorder.scalar(self.scalars.index(ref), program[ref], dtype, device)
        finally:
            self._is_recording = True

    def check_borrowed(self) -> None:
        for buffer, (clock, array, contents) in self.borrowed.items():
            if buffer in self.recorder.written or array.tobytes() != contents:
                cause = "it changes memory that a tensor and a NumPy array share"
                raise Split(cause, advice.CONVERT_ARRAY, at=clock)

    def check_overlap(self) -> None:
        """A Graph's writes land at its end, so nothing else that it reads may overlap them."""
        program, used = (
            self._state.program,
            [e for e in self.inputs.values() if e.used_at is not None],
        )
        others = [(each.ref, each.used_at) for each in used]
        others += [(ref, clock) for ref, (clock, _) in self._arrays.items()]
        conflicts = []
        for written, (ref, clock) in itertools.product(used, others):
            tensor, other = program[written.ref], program[ref]
            if written.written_at is None or other is tensor:
                continue
            if type(other) is np.ndarray:
                meets = tensor.is_cpu and program.check("shares_memory", written.ref, ref)
            else:
                meets = other.device == tensor.device and _overlap(tensor, other)
            if meets:
                conflicts.append((max(written.written_at, clock or 0), (tensor, other)))
        if conflicts:
            at, pair = min(conflicts, key=operator.itemgetter(0))
            raise Split(
                "a tensor that it writes to overlaps another",
                "Pass only the base tensor and take its views inside, or `.clone()` one of them",
                at=at,
                overlap=pair,
            )


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    first, second = _torch.memory_of(first), _torch.memory_of(second)
    if not (first.numel() and second.numel() and shares_memory(first, second)):
        return False
    distance = second.data_ptr() - first.data_ptr()
    return may_overlap(TensorSpec.of(first), TensorSpec.of(second), distance)


def require_plain_tensor(value: Any) -> None:
    """Split the call if the value is a tensor that no Graph can take as an input."""
    if isinstance(value, Object) and library.is_plain_tensor_class(value.kind):
        changing = "of a shape that keeps changing", "Use a tensor of a fixed shape, with a mask"
        what, remedy = library.unsupported(real(value)) or changing
        raise Split(f"`{value.label}` is {what}", remedy, shape_varies=True)
