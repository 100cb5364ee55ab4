"""Generate the Python source that runs a trace's steps on the hot path.

v3 = item(v1, "steps"); type(v3); v4 = add(v3, 1)    →    v3 = v1[k0]
                                                          if type(v3) is not k1: return MISS
                                                          v4 = v3 + k2
"""

from __future__ import annotations

import keyword
import types
from collections import Counter
from collections.abc import Sequence
from typing import Any

from autofuse._capture import library
from autofuse._capture.constants import equality_suffices, same_constant
from autofuse._capture.steps import ARGS, FUNCTION, GUARDS, KWARGS, OPERATIONS, ROOTS, Step
from autofuse._graph.graph import Ref
from autofuse._graph.source import Source, tuple_of

#: What generated code returns when a guard fails.
MISS = object()
#: Steps that always give the same value for the same operands, so they are evaluated only once.
_FIXED = ("field", "members", "is", "derives", "library", "modules", "decode", "tuple")
#: A fixed object of one of these types needs no guard on its type.
_KEEP_THEIR_CLASS = (
    *(types.FunctionType, types.MethodType, types.CellType, types.ModuleType),
    *(tuple, dict, property, staticmethod, classmethod, type),
)


class Emitter:
    """Writes linked steps as Python source, which keeps none of the call's arguments alive."""

    def __init__(
        self,
        source: Source,
        steps: Sequence[Step],
        values: Sequence[Any],
        used_elsewhere: Sequence[Any],
        pins_functions: bool,
    ) -> None:
        """With `pins_functions`, a global function is guarded by identity, which is faster."""
        self._source, self._values, self._pins_functions = source, values, pins_functions
        self._steps = {Ref(index): step for index, step in enumerate(steps, len(ROOTS))}
        self._miss = source.name(MISS)
        self._texts = {ARGS: "args", KWARGS: "kwargs"}
        #: The steps whose values are the same on every call, and so are constants of the source.
        self._fixed: set[Ref] = set()
        self._fix(FUNCTION)
        self._uses = Counter(a for step in steps for a in step.args if type(a) is Ref)
        self._uses.update(2 * [each for each in used_elsewhere if type(each) is Ref])
        #: The latest read and its expression, which a guard can inline.
        self._latest: tuple[Ref, str] | None = None

    def text(self, arg: Any) -> str:
        return self._texts[arg] if type(arg) is Ref else self._source.name(arg)

    def emit_guards(self) -> None:
        for ref, step in self._steps.items():
            if step.op in GUARDS:
                self._guard(ref, step.op, step.args[0])
            elif not step.is_effect:
                self._read(ref, step)

    def emit_again(self, ref: Ref, otherwise: str) -> None:
        """Repeat a step whose operands have new values. A guard that fails runs `otherwise`."""
        step = self._steps[ref]
        if step.op in GUARDS:
            differs = self._differs(ref, step.op, self._texts[step.args[0]])
            self._source.lines.append(f"if {differs}: {otherwise}")
        else:
            self._source.lines.append(f"{self._texts[ref]} = {self._expression(step)}")

    def emit_effects(
        self,
        outputs: Sequence[str],
        only: dict[Ref, Step] | None = None,
        given: dict[Ref, str] | None = None,
    ) -> None:
        """Emit all effects, or `only` some. `given` has expressions that replace some steps."""
        for ref, step in (only or self._steps).items():
            if given and ref in given:
                self._texts[ref] = given[ref]
            elif step.op == "output":
                self._texts[ref] = outputs[step.args[0]]
            elif step.op == "set_item":
                self._source.lines.append(self._expression(step))
            elif step.is_effect:
                self._texts[ref] = self._source.assign(self._expression(step))

    def _fix(self, ref: Ref) -> None:
        self._fixed.add(ref)
        self._texts[ref] = self._source.name(self._values[ref.index])

    def _has_fixed_operands(self, step: Step) -> bool:
        return all(arg in self._fixed for arg in step.args if type(arg) is Ref)

    def _read(self, ref: Ref, step: Step) -> None:
        of_tuple = step.op in ("item", "length") and type(self._first(step)) is tuple
        if (step.op in _FIXED or of_tuple) and self._has_fixed_operands(step):
            self._fix(ref)
        else:
            self._latest = ref, self._expression(step)
            self._texts[ref] = self._source.assign(self._latest[1])

    def _first(self, step: Step) -> Any:
        return self._values[step.args[0].index] if type(step.args[0]) is Ref else step.args[0]

    def _guard(self, ref: Ref, op: str, subject: Ref) -> None:
        source, value, text = self._source, self._values[subject.index], self._texts[subject]
        is_identity = op == "same" or (op == "constant" and type(value) in library.SINGLETONS)
        if op == "type" and self._is_pinned(subject, value):
            source.lines.append(f"if {text} is not {source.name(value)}: return {self._miss}")
            self._fix(subject)
        self._fix(ref)
        if subject in self._fixed and (op != "type" or type(value) in _KEEP_THEIR_CLASS):
            return
        is_exact = type(value) is int and -5 <= value <= 256
        if self._latest and self._latest[0] == subject and self._uses[subject] == 1:
            is_length = self._steps[subject].op == "length"
            # Only this guard uses the read, so inline it.
            if is_identity or op == "type" or (is_exact and is_length):
                source.lines.pop()
                text, op = f"({self._latest[1]})", "type" if op == "type" else "same"
        self._latest = None
        source.lines.append(f"if {self._differs(ref, op, text)}: return {self._miss}")

    def _differs(self, guard: Ref, op: str, text: str) -> str:
        expected, value, name = self._texts[guard], self._values[guard.index], self._source.name
        if op == "type":
            return f"type({text}) is not {expected}"
        is_other = f"{text} is not {expected}"
        if op == "same" or type(value) in library.SINGLETONS:
            return is_other
        if equality_suffices(value):
            return (
                f"{is_other} and (type({text}) is not {name(type(value))} or {text} != {expected})"
            )
        return f"{is_other} and not {name(same_constant)}({text}, {expected})"

    def _is_pinned(self, subject: Ref, value: Any) -> bool:
        step = self._steps.get(subject)
        if not step or subject in self._fixed or not self._has_fixed_operands(step):
            return False
        is_function = type(value) is types.FunctionType and value.__closure__ is None
        return self._pins_functions and (is_function or type(value) in (types.ModuleType, property))

    def _expression(self, step: Step) -> str:
        function, template = OPERATIONS[step.op]
        texts = [self.text(arg) for arg in step.args]
        if step.op in ("attribute", "field") and _is_safe_name(name := step.args[1]):
            return f"{texts[0]}.{name}"
        match step.op:
            case "tuple":
                return tuple_of(texts)
            case "list":
                return f"[{', '.join(texts)}]"
            case "call":
                return f"{texts[0]}({', '.join(texts[1:])})"
        if template:
            return template.format(*texts)
        return f"{self._source.name(function)}({', '.join(texts)})"


def _is_safe_name(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
