"""Run torch's functions for the tracer, on copies of the user's tensors, and record the operators.

The copies are real tensors, so shapes, strides and exceptions are exactly eager's. Only the copy of
a DTensor is a fake tensor without data.
"""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from autofuse import _torch
from autofuse._capture import advice, library, objects
from autofuse._capture.aten import repeat_interleave, tensors_in
from autofuse._capture.constants import is_constant
from autofuse._capture.containers import ListProxy
from autofuse._capture.functionalize import Buffer
from autofuse._capture.primitives import NULL
from autofuse._capture.proxies import (
    ArrayProxy,
    ObjectProxy,
    Symbol,
    TensorProxy,
    leaves,
    mapped,
    real,
)
from autofuse._capture.recorder import Recorder
from autofuse._capture.refusal import LOOP, Refusal, Split
from autofuse._capture.runtime_scalars import call_with_symbols
from autofuse._capture.state import TracerState, is_tuple
from autofuse._capture.torch_function import Overriding, call_override
from autofuse._errors import summarise
from autofuse._graph import effects
from autofuse._graph.analysis import checks_values, is_inexact
from autofuse._graph.graph import Node, Ref, TensorSpec
from autofuse._graph.memory import copy_inputs, shares_memory, tensors_overlap
from autofuse._graph.operators import base_name, evaluate, is_view

_BASIC_INDICES = (int, np.int64, np.int32, slice, type(None), type(...))
_TAKE_ARRAYS = library.words(
    "__getitem__ __setitem__ as_tensor asarray from_numpy new_tensor tensor"
)
_FACTORIES = library.words("arange empty linspace new_empty new_zeros ones zeros")


@dataclass
class InputTensor:
    """An external tensor that the trace has copied."""

    proxy: TensorProxy
    ref: Ref
    is_differentiable: bool
    #: The instruction counts at which an operator first read it, and first wrote to it.
    used_at: int | None = None
    written_at: int | None = None


class TensorTracer:
    """The part of the tracer that handles tensors."""

    def __init__(self, state: TracerState, perturbs: bool) -> None:
        """With `perturbs`, the copies get other values than the originals."""
        self._state, self._perturbs = state, perturbs
        self.recorder = Recorder()
        self.inputs: dict[Buffer, InputTensor] = {}
        #: The steps whose values are the Graph's run-time scalars.
        self.scalars: list[Ref] = []
        #: Results that must be computed even if nothing reads them, since computing may raise.
        self.checked: list[Buffer] = []
        self.operators = 0
        self.has_asked_for_gradients = False
        #: In a loop's body: a 0-d tensor that is true if every branch on data so far goes as
        #: traced.
        self.condition: TensorProxy | None = None
        #: The labels of the numbers that are run-time scalars.
        self.scalar_labels: set[str] = set()
        #: By the id of each view at a changing index: its external base, and the index's labels.
        self._moving: dict[int, tuple[TensorProxy, frozenset[str]]] = {}
        #: The steps whose views the traced code has received. Equal steps are merged, but eager
        #: makes a new tensor each time, and the code may then reshape one of them in place.
        self._given_views: set[Ref] = set()
        #: The members of torch.Tensor that the code has used and that its base class defines. One
        #: step guards that none has been overridden.
        self.inherited: set[str] = set()
        self.grad_enabled = torch.is_grad_enabled()
        #: When the first operator ran since the call switched to another grad mode.
        self._switched_at: int | None = None
        self._is_inference = torch.is_inference_mode_enabled()
        #: For the step of each external NumPy array: when it was first read, and its copy.
        self._arrays: dict[Ref, tuple[int, np.ndarray | None]] = {}
        #: For each tensor on a NumPy array's memory: when it was made, the array, and its bytes
        #: then.
        self.numpy_backed: dict[Buffer, tuple[int, np.ndarray, bytes]] = {}
        self._mode = _torch.dispatch_mode(self._run_operator)
        self._computed_on: set[int] = set()
        self._is_recording = True
        # A Refusal is stored as well as raised, because torch's C++ swallows some exceptions.
        self._refusal: Refusal | None = None

    def example(self, tensor: TensorProxy) -> torch.Tensor:
        """The real tensor behind a proxy. An external tensor is copied, and becomes an input."""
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
            tensor.example, self.inputs[buffer] = (
                copy,
                InputTensor(tensor, tensor.ref, is_differentiable),
            )
            if is_differentiable and _torch.saves_through_hooks():
                cause = "it runs under hooks on saved tensors, as with `checkpoint`"
                raise Split(cause, "Upgrade to torch 2.8 or later", at=0)
        return tensor.example

    def _view_again(self, tensor: TensorProxy) -> torch.Tensor:
        """For a view that DTensor took from a gathered copy: take it from its base instead.

        The view then sees writes to the base, and the base sees writes to the view.
        """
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
        if _torch.is_dtensor(original):  # no rank has room for the whole tensor
            state.fake_mode = state.fake_mode or _torch.fake_mode()
            options: Any = {"dtype": original.dtype, "device": original.device}
            with state.fake_mode:
                return torch.empty_strided(original.shape, original.stride(), **options)
        (copy,) = copy_inputs([_torch.first_sample(original)])
        if self._perturbs and copy.is_floating_point():
            copy.as_strided((TensorSpec.of(copy).span,), (1,)).mul_(1.0625).add_(0.03125)
        return copy

    def use_as_input(self, tensor: TensorProxy) -> None:
        """Make an external tensor an input of the Graph, even if no operator uses it."""
        taken = self.inputs[Recorder.view(self.example(tensor)).buffer]
        taken.used_at = taken.used_at or 0

    def require(self, test: TensorProxy, outcome: bool) -> None:
        """Add `test == outcome` to the condition under which a loop's iteration is valid."""
        holds = self.example(self.call(torch.clone if outcome else torch.logical_not, (test,), {}))
        with torch.inference_mode(False), self._mode:
            self._add_condition(holds)

    def _add_condition(self, holds: torch.Tensor) -> None:
        """The caller must have entered `self._mode`, so that the `&` is recorded."""
        both = holds if self.condition is None else holds & self.example(self.condition)
        self.condition = TensorProxy(self._state, example=both)

    def member(self, name: str) -> Any:
        """A member of torch.Tensor, with a guard against monkey patches. None if there is none."""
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

    def note_read(self, array: ArrayProxy) -> None:
        self._arrays.setdefault(array.ref, (self._state.instruction_count, None))

    def contents(self, array: ArrayProxy) -> np.ndarray:
        """A read-only copy of a small external array. A guard compares its bytes on each call."""
        self.note_read(array)
        state, (when, copy) = self._state, self._arrays[array.ref]
        if copy is None:
            contents = state.read(f"{array.label}[:]", "array_contents", array.ref)
            if contents is None or not is_constant(contents):
                cause = f"`{array.label}` is a NumPy array that is large or keeps changing"
                raise Split(cause, advice.CONVERT_ARRAY)
            copy = real(array).copy(order="K")
            copy.flags.writeable = False
            self._arrays[array.ref] = (when, copy)
            state.created_at[id(copy)] = (state.instruction_count, copy)
        return copy

    def index(
        self, function: Callable[..., Any], tensor: TensorProxy, key: Any, *value: Any
    ) -> Any:
        """`tensor[key]`, or with a value `tensor[key] = value`.

        If the index changes between calls, a step takes the view in Python, and the view is an
        input of the Graph. So one Graph serves every index.
        """
        state, parts = self._state, key if type(key) is tuple else (key,)
        moving = [
            symbol
            for part in parts
            for symbol in leaves(part)
            if type(symbol) is Symbol
            # A slice's bound is pinned at first, since it may set the shape.
            and (hasattr(real(part), "__index__") or symbol.labels & state.hints.unpinnable)
        ]
        # Only basic indexing gives a view.
        is_basic = all(type(real(part)) in _BASIC_INDICES for part in parts)
        is_plain = all(type(leaf) is Symbol or is_constant(leaf) for leaf in leaves(key))
        if (
            not (moving and is_basic and is_plain)
            or (base := self._external_step(tensor, parts)) is None
        ):
            return self.call(function, (tensor, key, *value), {})
        self._require_callers_grad_mode([state.program[base]])
        view = state.read(f"{tensor.label}[...]", "item", base, state.operand(key))
        if (origin := self.external_base(tensor)) is not None:
            self._moving[id(real(view))] = origin, frozenset().union(*(s.labels for s in moving))
        if any(type(part) is slice or type(real(part)) is slice for part in parts):
            label = f"the shape of {view.label}"
            state.pin(
                Symbol(state, state.program.add("attribute", view.ref, "shape"), frozenset([label]))
            )
        if value or self._was_given(view):
            return self.call(function, (view, ..., *value), {})
        return view

    def _was_given(self, view: TensorProxy) -> bool:
        """Whether the traced code has received this view before. From now on it has."""
        assert view.ref is not None
        was_given = view.ref in self._given_views
        self._given_views.add(view.ref)
        return was_given

    def external_base(self, tensor: TensorProxy) -> TensorProxy | None:
        """The external tensor that this one is, or is a view of."""
        if tensor.ref:
            return tensor
        taken = self.inputs.get(Recorder.view(self.example(tensor)).buffer)
        return taken.proxy if taken else None

    def indexed_fields(self) -> list[tuple[str, frozenset[str]]]:
        """The labels of each input that also has a view at a changing index, and of that index."""
        used = {id(each.proxy) for each in self.inputs.values() if each.used_at is not None}
        return [(base.label, labels) for base, labels in self._moving.values() if id(base) in used]

    def _external_step(self, tensor: TensorProxy, key: Sequence[Any] | None = None) -> Ref | None:
        """The step that gives an external tensor, or a view of one, before the Graph runs."""
        if tensor.ref:
            parts = key and tuple(real(part) for part in key)
            return tensor.ref if _torch.gives_true_view(real(tensor), parts) else None
        view = Recorder.view(self.example(tensor))
        base = self.inputs.get(view.buffer)
        if not (base and _torch.gives_true_view(real(base.proxy))):
            return None
        ref = base.ref
        for step in view.chain:
            if base_name(step.op) != "alias":  # so that two `u[i][j]` are one input
                ref = self._state.program.add("view", ref, step)
        return ref

    def data(self, tensor: TensorProxy) -> Any:
        """`tensor.data`, which unlike `detach` has a version counter of its own."""
        if (ref := self._external_step(tensor)) is None:
            return self.call(torch.Tensor.detach, (tensor,), {})
        data = self._state.read(f"{tensor.label}.data", "attribute", ref, "data")
        return self.call(torch.Tensor.detach, (data,), {}) if self._was_given(data) else data

    def _require_callers_grad_mode(self, tensors: list[torch.Tensor]) -> None:
        """Split the call if these tensors need gradients and the code has switched the grad mode.

        A Graph runs in one grad mode, which is that of its caller.
        """
        if self.grad_enabled == torch.is_grad_enabled():
            self._switched_at = None
            return
        self._switched_at = self._switched_at or self._state.instruction_count
        if any(tensor.requires_grad for tensor in tensors):
            raise Split(
                "it switches gradients on or off",
                "Switch them outside the decorated function, or use `.detach()`",
                at=self._switched_at,
                runs_instruction=False,
            )

    def call(self, function: Any, args: Any, kwargs: dict[str, Any], name: str = "") -> Any:
        """Call a torch function on proxies, and return its result with proxies for the tensors."""
        name = name or function.__name__
        sizes = (
            (each for each in leaves(args) if type(each) is Symbol) if name in _FACTORIES else ()
        )
        if any(each.labels & self._state.hints.trip_counts for each in sizes):
            raise Split(f"{LOOP}, and its length sets the size of a tensor")
        proxies: dict[int, TensorProxy] = {}
        overriding: list[ObjectProxy] = []
        arrays: list[tuple[Any, np.ndarray]] = []

        def to_example(value: Any) -> Any:
            if isinstance(value, TensorProxy):
                proxies[id(self.example(value))] = value
                return value.example
            if isinstance(value, ListProxy) and value.kind is list:
                return mapped(to_example, value.items)
            if isinstance(value, (ArrayProxy, np.ndarray)) and name in _TAKE_ARRAYS:
                array = self.contents(value) if isinstance(value, ArrayProxy) else value
                if min(real(value).strides, default=0) >= 0:
                    arrays.append((array, array.copy(order="K")))
                    return arrays[-1][1]
            elif isinstance(value, ObjectProxy):
                return self._object_argument(value, overriding, to_example)
            elif type(value) is Symbol and value.tensor is not None:
                self.example(value.tensor)  # copy it now, while no operator is being recorded
                return value
            elif type(value) is Symbol or is_constant(value) or library.is_builtin_class(value):
                return value
            elif is_tuple(value):
                return mapped(to_example, tuple(value))
            if isinstance(value, (ArrayProxy, np.ndarray)):
                raise Split("it passes a NumPy array to a tensor operation", advice.CONVERT_ARRAY)
            raise Split(
                f"it passes a {type(real(value)).__name__} to `{name}`", advice.PLAIN_ARGUMENTS
            )

        def to_proxy(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return proxies.setdefault(id(value), TensorProxy(self._state, example=value))
            if is_tuple(value):
                return type(value)(mapped(to_proxy, tuple(value)))
            return value.proxy if type(value) is Overriding else value

        args, kwargs = mapped(to_example, (tuple(args), kwargs))
        if overriding:
            return call_override(self._state, function, args, kwargs, overriding, to_proxy)
        if name not in library.METADATA:
            self._require_callers_grad_mode(list(tensors_in((args, kwargs))))
        result = self._record(function, name, args, kwargs)
        for array, copy in arrays:
            if isinstance(result, torch.Tensor) and result.is_cpu and shares_memory(result, copy):
                if not array.flags.writeable or array.strides != copy.strides:
                    raise Split(f"`{name}` shares memory with a NumPy array", advice.CONVERT_ARRAY)
                record = (self._state.instruction_count, array, array.tobytes())
                self.numpy_backed[Recorder.view(result).buffer] = record
        self.check_numpy_backed()
        return mapped(to_proxy, result)

    def _object_argument(
        self, value: ObjectProxy, overriding: list[ObjectProxy], convert: Any
    ) -> Any:
        """What to pass to torch for an object, such as a named tuple or a wrapper of a tensor."""
        state = self._state
        require_plain_tensor(value)
        if objects.special_method(state, value, "__torch_function__") is not NULL:
            overriding.append(value)
            return Overriding(value)
        if (inner := objects.base_value(state, value)) is NULL:
            raise Split(f"it passes a {value.kind.__name__} to torch", advice.PLAIN_ARGUMENTS)
        return mapped(convert, inner)

    def _record(self, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Call a torch function on real tensors, and check that all it did has been recorded."""
        if name in library.ATTENTION_FAST_PATHS and _torch.autocast_dtypes():
            raise Split("it runs an attention layer's fast path under autocast")
        if "attention" in name or name in library.ATTENTION_FAST_PATHS:
            self._state.program.check("attention_kernels")
        if name == "requires_grad":
            self.has_asked_for_gradients = True
            if _torch.are_transforms_active():
                raise Split("it reads `requires_grad` under torch.func", advice.PASS_IN)
        if name == "repeat_interleave" and args:
            function = repeat_interleave
        self._computed_on.clear()
        self._state.has_changed_state = True
        try:
            # In inference mode, the dispatch mode would see operators that are not yet decomposed.
            with (
                _torch.without_transforms(),
                torch.inference_mode(False),
                torch.set_grad_enabled(self.grad_enabled),
                self._mode,
            ):
                result = call_with_symbols(function, args, kwargs, self._symbol_to_tensor)
        except Exception as error:
            if not self._refusal:
                cause = f"it raised {summarise(error)}"
                raise Split(cause, advice.AVOID_ERROR, is_error=True) from None
        if refusal := self._refusal:
            remedy = refusal.advice or advice.MOVE_OUT
            if name in ("__getitem__", "__setitem__") and refusal.cause == advice.READS_A_VALUE[0]:
                remedy = "Index with a 1-d tensor, as in `u[i[None]]`, and slice with integers"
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
        # If an argument reached no operator, the function has read its data in some other way.
        read = (
            args[:1]
            if name in library.METADATA_OF_SECOND
            else (args[name == "new_tensor" :], kwargs)
        )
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
        """The dispatch mode's handler: record one ATen call, and note which inputs it uses."""
        if not self._is_recording or function.namespace == "prim":  # a fake tensor's `.device`
            return function(*args, **kwargs)
        operands, when = list(tensors_in((args, kwargs))), self._state.instruction_count
        self._computed_on.update(map(id, operands))
        try:
            # Tracing and checking dropout rewinds the generators that all threads share.
            is_dropout = effects.draws(Node(str(function), args, kwargs, ()))
            if is_dropout and not self._state.program.check("is_only_thread"):
                raise Refusal(
                    "it uses dropout while another thread may draw random numbers",
                    "Multiply by a mask from `torch.rand` instead",
                )
            # A constant, from `aten.lift_fresh`, keeps its data.
            fake_mode = "lift" not in str(function) and self._state.fake_mode
            with _torch.without_function_modes(), fake_mode or contextlib.nullcontext():
                result = self.recorder.run(function, args, kwargs)
            buffers = [Recorder.view(each).buffer for each in operands]
            if not is_view(str(function)):
                self.operators += 1
                for each in filter(None, map(self.inputs.get, buffers)):
                    each.used_at = when if each.used_at is None else each.used_at
            for buffer in self.recorder.written.intersection(buffers).intersection(self.inputs):
                self._note_write(self.inputs[buffer])
        except Refusal as refusal:
            self._refusal = self._refusal or refusal
            raise
        if isinstance(result, torch.Tensor):
            node = Node(str(function), args, kwargs, TensorSpec.of(result))
            if checks_values(node) and result.is_cuda and self.condition is not None:
                # The Graph runs to its end whichever way the branch goes, and a GPU cannot recover
                # from a bad index.
                self._refusal = Refusal(
                    "it indexes with a tensor after a branch on data", "Index before the branch"
                )
            if checks_values(node) and Recorder.view(result).buffer not in self.inputs:
                self.checked.append(Recorder.view(result).buffer)
        return result

    def _note_write(self, written: InputTensor) -> None:
        if real(written.proxy).is_inference() and not self._is_inference:
            raise Refusal(
                "it writes to an inference tensor outside inference mode", advice.OUT_OF_PLACE
            )
        if written.is_differentiable and _torch.is_leaf_or_its_view(real(written.proxy)):
            raise Refusal("it writes to a leaf that needs gradients", advice.OUT_OF_PLACE)
        if written.written_at is None:
            written.written_at = self._state.instruction_count

    def _symbol_to_tensor(
        self, symbol: Symbol, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        """A 0-d tensor with the symbol's value, which the Graph takes as a run-time scalar."""
        program = self._state.program
        if symbol.tensor is not None:
            number = self.example(symbol.tensor)
            if dtype not in (torch.float64, torch.complex128):  # some operators raise on overflow
                self._add_condition(~(number.abs() > torch.finfo(dtype).max))
            return number.to(device, dtype)
        self.scalar_labels |= symbol.labels
        if dtype.is_complex:
            parts = (program.add("attribute", symbol.ref, part) for part in ("real", "imag"))
            symbols = [Symbol(self._state, ref, symbol.labels) for ref in parts]
            return torch.complex(
                *(self._symbol_to_tensor(s, _torch.real_dtype(dtype), device) for s in symbols)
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

    def check_numpy_backed(self) -> None:
        """Split the call if memory that a tensor shares with a NumPy array has been written to."""
        for buffer, (when, array, contents) in self.numpy_backed.items():
            if buffer in self.recorder.written or array.tobytes() != contents:
                cause = "it changes memory that a tensor and a NumPy array share"
                raise Split(cause, advice.CONVERT_ARRAY, at=when)

    def check_overlap(self) -> None:
        """Split the call if a written input overlaps another input or an array that was read.

        A Graph makes its writes at its end, so a read through the other tensor would miss them.
        """
        program, used = (
            self._state.program,
            [e for e in self.inputs.values() if e.used_at is not None],
        )
        others = [(each.ref, each.used_at) for each in used]
        others += [(ref, when) for ref, (when, _) in self._arrays.items()]
        conflicts = []
        for written, (ref, when) in itertools.product(used, others):
            tensor, other = program[written.ref], program[ref]
            if written.written_at is None or other is tensor:
                continue
            if type(other) is np.ndarray:
                meets = tensor.is_cpu and program.check("shares_memory", written.ref, ref)
            else:
                meets = other.device == tensor.device and tensors_overlap(tensor, other)
            if meets:
                conflicts.append((max(written.written_at, when or 0), (tensor, other)))
        if conflicts:
            at, pair = min(conflicts, key=operator.itemgetter(0))
            cause = "a tensor that it writes to overlaps another"
            remedy = (
                "Pass only the base tensor and take its views inside, or `.clone()` one of them"
            )
            if any(id(each) in self._moving for each in pair):
                cause = "it changes a tensor, and uses a view of it at an index that changes"
                remedy = "Give the index as a 1-d tensor"
            raise Split(cause, remedy, at=at, overlap=pair)


def require_plain_tensor(value: Any) -> None:
    """Split the call if the value is a tensor that no Graph can take as an input."""
    if isinstance(value, ObjectProxy) and library.is_plain_tensor_class(value.kind):
        changing = "of a shape that keeps changing", "Use a tensor of a fixed shape, with a mask"
        what, remedy = library.unsupported(real(value)) or changing
        raise Split(f"`{value.label}` is {what}", remedy, shape_varies=True)
