"""Translate the bytecode of CPython 3.10 to 3.14 into one small instruction set.

`self.u = u` becomes `load u; load self; const "u"; apply setattr(second, third, first)`. Each
operation is a method of the Interpreter, and all that touches an object is an `apply` or a `call`.
"""

from __future__ import annotations

import dis
import functools
import hashlib
import inspect
import operator
import os
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

from autofuse._capture import primitives
from autofuse._capture.location import Location
from autofuse._capture.primitives import NULL
from autofuse._capture.refusal import Refusal

VERSION = sys.version_info[:2]
_NEWEST = (3, 14)
_JUMPS = ("jump", "jump_if_true", "jump_if_false", "jump_if_exhausted", "setup", "send")
_ENDS = ("jump", "return_value", "reraise")
#: A function that uses one of these names may look at its own frame, which the Interpreter only
#: imitates. A call is never split inside such a function.
_READS_ITS_FRAME = {"dir", "eval", "exec", "_getframe", "currentframe"}
_READS_ITS_FRAME |= {"breakpoint", "set_trace", "embed"}
_COROUTINE = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_ITERABLE_COROUTINE

Operation = tuple[str, Any]


class Handler(NamedTuple):
    """An entry of the exception table: where to jump, and what to leave on the stack."""

    target: int
    stack_depth: int
    pushes_position: bool


class Instruction(NamedTuple):
    op: str
    argument: Any
    line: int
    handler: Handler | None


def _apply(function: Callable[..., Any], *order: int) -> list[Operation]:
    """Pop `len(order)` values, call the function on them, and push its result.

    `order` has each argument's position among the popped values, where 0 is the deepest.
    """
    return [("apply", (function, order))]


def _const(value: Any) -> list[Operation]:
    return [("const", value)]


_POP: list[Operation] = [("pop", None)]
_SWAP: list[Operation] = [("swap", 2)]
_DUP: list[Operation] = [("copy", 1)]
_NULL, _TRUTH = _const(NULL), _apply(operator.truth, 0)
_GLOBALS = [("function", None), *_const("__globals__"), *_apply(getattr, 0, 1)]
_SLICE: list[Operation] = [("build", (lambda bounds: slice(*bounds), 2))]
_ENTER = [*_DUP, *_const("__exit__"), *_apply(primitives.context_method, 0, 1), *_SWAP]
_ENTER += [*_const("__enter__"), *_apply(primitives.context_method, 0, 1), ("call", (1, ()))]
_SET_ITEM = [*_apply(operator.setitem, 1, 2, 0), *_POP]
#: The start of FOR_ITER's translation, `next(iterator, NULL)`. A `jump_if_exhausted` follows it.
_NEXT_ITEM = [*_DUP, *_NULL, *_apply(next, 0, 1)]
#: How deep in the stack a `with` block's `__exit__` lies, when its body has raised an error.
_EXIT_DEPTH = {(3, 10): 7, (3, 14): 5}.get(VERSION, 4)
_CONVERSIONS: tuple[Any, ...] = (None, str, repr, ascii)
_FUNCTION_PARTS = {8: "__closure__", 4: "__annotations__", 2: "__kwdefaults__", 1: "__defaults__"}
_OLD_NAMES = {"SUBTRACT": "sub", "MULTIPLY": "mul", "TRUE_DIVIDE": "truediv", "MODULO": "mod"}
_OLD_NAMES |= {"FLOOR_DIVIDE": "floordiv", "POWER": "pow", "MATRIX_MULTIPLY": "matmul"}
_SYMBOLS = {symbol: name for name, symbol in primitives.INFIX.items()} | {"[]": "getitem"}
_SYMBOLS |= {f"{primitives.INFIX[name]}=": f"i{name}" for name in primitives.ARITHMETIC}

_IGNORED = ("NOP", "RESUME", "PRECALL", "EXTENDED_ARG", "NOT_TAKEN", "COPY_FREE_VARS", "KW_NAMES")
_SIMPLE: dict[str, list[Operation]] = {
    **{name: [] for name in (*_IGNORED, "GEN_START")},
    "POP_TOP": _POP,
    "POP_ITER": _POP,
    "END_FOR": _POP * (2 if VERSION == (3, 12) else 1),
    "END_SEND": _SWAP + _POP,
    "PUSH_NULL": _NULL,
    "DUP_TOP": _DUP,
    "DUP_TOP_TWO": [("copy", 2), ("copy", 2)],
    "ROT_TWO": _SWAP,
    "ROT_THREE": [("swap", 3), *_SWAP],
    "ROT_FOUR": [("swap", 4), ("swap", 3), *_SWAP],
    "RETURN_VALUE": [("return_value", None)],
    "RETURN_GENERATOR": _const(None),
    "YIELD_VALUE": [("yield_value", None)],
    "LOAD_ASSERTION_ERROR": _const(AssertionError),
    "TO_BOOL": _TRUTH,
    "UNARY_NOT": _TRUTH + _apply(operator.not_, 0),
    "UNARY_POSITIVE": _apply(operator.pos, 0),
    "UNARY_NEGATIVE": _apply(operator.neg, 0),
    "UNARY_INVERT": _apply(operator.invert, 0),
    "BINARY_SUBSCR": _apply(operator.getitem, 0, 1),
    "BINARY_SLICE": _SLICE + _apply(operator.getitem, 0, 1),
    "STORE_SUBSCR": _SET_ITEM,
    "STORE_SLICE": _SLICE + _SET_ITEM,
    "DELETE_SUBSCR": _apply(operator.delitem, 0, 1) + _POP,
    "GET_ITER": _apply(iter, 0),
    "GET_YIELD_FROM_ITER": _apply(iter, 0),
    "LIST_TO_TUPLE": _apply(tuple, 0),
    "FORMAT_SIMPLE": _apply(format, 0),
    "FORMAT_WITH_SPEC": _apply(format, 0, 1),
    "BEFORE_WITH": _ENTER,
    "CHECK_EXC_MATCH": [("copy", 2), *_apply(primitives.exception_matches, 1, 0)],
    "PUSH_EXC_INFO": [("enter_handler", None)],
    "POP_EXCEPT": [("leave_handler", None)],
    "POP_BLOCK": [("pop_block", None)],
    "WITH_EXCEPT_START": [("exit_context", _EXIT_DEPTH)],
    "RERAISE": [("reraise", None)],
    "CLEANUP_THROW": [("reraise", None)],
    "INTRINSIC_STOPITERATION_ERROR": [],
}
_ADD_TO: dict[str, Callable[..., Any]] = {
    "LIST_APPEND": list.append,
    "LIST_EXTEND": list.extend,
    "SET_ADD": set.add,
    "SET_UPDATE": set.update,
    "DICT_UPDATE": dict.update,
    "DICT_MERGE": primitives.merge_keywords,
}


class Code:
    """A code object, translated. Variables and cells are numbered by their place in `names`."""

    def __init__(self, code: CodeType) -> None:
        if VERSION > _NEWEST:
            newest = ".".join(map(str, _NEWEST))
            raise Refusal(f"the tracer knows no Python after {newest}", f"Use Python {newest}")
        if code.co_flags & _COROUTINE:
            raise Refusal(f"`{code.co_name}` is `async`", "Decorate a plain function that it calls")
        self.original, self.file = code, code.co_filename
        own = dict.fromkeys(code.co_varnames + code.co_cellvars)
        self.names = (*own, *code.co_freevars)
        self.is_generator = bool(code.co_flags & inspect.CO_GENERATOR)
        self.can_split = _READS_ITS_FRAME.isdisjoint(code.co_names)
        self.instructions = self._translate_all()
        #: For the first instruction of each loop, the last instruction that jumps back to it.
        self.loops = {
            each.argument: position
            for position, each in enumerate(self.instructions)
            if each.op in _JUMPS and each.argument <= position
        }
        #: Maps the instruction at which an iteration begins to its loop's first instruction. An
        #: iteration of a `for` loop begins at the call of `next`.
        self.iteration_starts = {
            start + len(_NEXT_ITEM) - 1 if self.is_for_loop(start) else start: start
            for start in self.loops
        }

    def location(self, position: int) -> Location:
        return Location(self.file, self.instructions[position].line, self.original.co_name)

    def is_for_loop(self, start: int) -> bool:
        """Whether the loop that begins here starts with the translation of FOR_ITER."""
        jump = start + len(_NEXT_ITEM)
        return jump < len(self.instructions) and self.instructions[jump].op == "jump_if_exhausted"

    def _translate_all(self) -> list[Instruction]:
        code = self.original
        lines = {at: line for start, stop, line in code.co_lines() for at in range(start, stop, 2)}
        cells = code.co_cellvars if VERSION == (3, 10) else ()
        translated = [(("make_cell", self.names.index(name)), 0) for name in cells]
        positions, keywords, wrappers = {}, (), set()
        for each in dis.get_instructions(code):
            positions[each.offset] = len(translated)
            if each.opname == "KW_NAMES":
                keywords = code.co_consts[each.arg or 0]
            # A handler that wraps every generator's body.
            if each.argrepr == "INTRINSIC_STOPITERATION_ERROR":
                wrappers.add(each.offset)
            translated += [(op, each.offset) for op in self._translate(each, keywords)]
            keywords = () if each.opname == "CALL" else keywords
        handlers = {
            offset: Handler(positions[entry.target], entry.depth, entry.lasti)
            for entry in getattr(dis.Bytecode(code), "exception_entries", ())
            if entry.target not in wrappers
            for offset in range(entry.start, entry.end, 2)
        }
        instructions, line = [], code.co_firstlineno
        for (op, argument), offset in translated:
            line = lines.get(offset) or line
            argument = positions[argument] if op in _JUMPS else argument
            instructions.append(Instruction(op, argument, line, handlers.get(offset)))
        return instructions

    def _translate(self, each: dis.Instruction, keywords: tuple[str, ...]) -> list[Operation]:
        name, number, value = each.opname, each.arg or 0, each.argval
        name = each.argrepr if name == "CALL_INTRINSIC_1" else name
        if (simple := _SIMPLE.get(name, _SIMPLE.get(name.removeprefix("INTRINSIC_")))) is not None:
            return simple
        for family in (self._variable, _operator, _builder, _control_flow, _call):
            if operations := family(name, number, value if name != "CALL" else keywords, each):
                return operations
        code = self.original
        line = next(line for _, stop, line in code.co_lines() if each.offset < stop)
        what, advice = f"the Python instruction {name}", "Move that line to a function of its own"
        if name == "LOAD_BUILD_CLASS":
            what, advice = "a `class` statement", "Define the class outside the function"
        elif name.startswith("MATCH_"):
            what, advice = "a `match` statement that unpacks its subject", "Use `if` instead"
        place = f"{os.path.basename(code.co_filename)}:{line}"
        raise Refusal(f"`{code.co_name}` has {what}, at {place}", advice)

    def _variable(self, name: str, number: int, value: Any, _: Any) -> list[Operation] | None:
        if VERSION == (3, 10) and (name.endswith("_DEREF") or name == "LOAD_CLOSURE"):
            number = self.names.index(value)
        if name.count("_FAST") == 2:
            first, second = (w.lower() for w in name.split("_") if w in ("LOAD", "STORE"))
            return [(first, number >> 4), (second, number & 15)]
        named, cell = _const(value), [("load", number)]
        attribute = named + _apply(getattr, 0, 1)
        match name:
            case "LOAD_CONST" | "LOAD_SMALL_INT":
                return named
            case "LOAD_COMMON_CONSTANT":
                return _const((AssertionError, NotImplementedError, tuple, all, any)[number])
            case "LOAD_FAST" | "LOAD_FAST_CHECK" | "LOAD_FAST_BORROW" | "LOAD_CLOSURE":
                return [("load", number)]
            case "LOAD_FAST_AND_CLEAR":
                return [("load_and_clear", number)]
            case "STORE_FAST":
                return [("store", number)]
            case "DELETE_FAST":
                return [("load", number), *_POP, *_NULL, ("store", number)]
            case "MAKE_CELL":
                return [("make_cell", number)]
            case "LOAD_DEREF":
                return [*cell, *named, *_apply(primitives.load_cell, 0, 1)]
            case "STORE_DEREF":
                return [*cell, *_const("cell_contents"), *_apply(setattr, 1, 2, 0), *_POP]
            case "DELETE_DEREF":
                return [*cell, *_const("cell_contents"), *_apply(delattr, 0, 1), *_POP]
            case "LOAD_GLOBAL":
                null = _NULL * (VERSION > (3, 10) and number & 1)
                load = [("function", None), *named, *_apply(primitives.load_global, 0, 1)]
                return null + load if VERSION < (3, 13) else load + null
            case "STORE_GLOBAL":
                return _GLOBALS + named + _SET_ITEM
            case "LOAD_ATTR":
                return attribute + _NULL * (VERSION > (3, 11) and number & 1)
            case "LOAD_METHOD":
                return attribute + _NULL
            case "LOAD_SUPER_ATTR":
                return [("call", (3, ())), *attribute, *_NULL * (number & 1)]
            case "LOAD_SPECIAL":
                method = _const(("__enter__", "__exit__")[number])
                return method + _apply(primitives.context_method, 0, 1) + _NULL
            case "STORE_ATTR":
                return named + _apply(setattr, 1, 2, 0) + _POP
            case "DELETE_ATTR":
                return named + _apply(delattr, 0, 1) + _POP
            case "IMPORT_NAME":
                return _GLOBALS + named + _apply(primitives.import_module, 3, 2, 1, 0)
            case "IMPORT_FROM":
                return _DUP + named + _apply(primitives.import_from, 0, 1)
        return None

    def is_live(self, variable: int, position: int) -> bool:
        """Whether the code may still read a variable, if it continues from `position`."""
        if not {"locals", "vars"}.isdisjoint(self.original.co_names):
            return True
        if variable == 0 and "__class__" in self.original.co_freevars:  # `super()` reads it
            return True
        # Python 3.10 has no exception table, so assume that any handler may run next.
        waiting = [position, *(each.argument for each in self.instructions if each.op == "setup")]
        seen = set()
        while waiting:
            if (position := waiting.pop()) in seen or position == len(self.instructions):
                continue
            seen.add(position)
            op, argument, _, handler = self.instructions[position]
            if op in ("load", "load_and_clear", "make_cell") and argument == variable:
                return True
            waiting += [handler.target] if handler else []
            waiting += [argument] if op in _JUMPS else []
            if op not in _ENDS and (op != "store" or argument != variable):
                waiting.append(position + 1)
        return False


def _operator(name: str, number: int, value: Any, each: dis.Instruction) -> list[Operation] | None:
    family, _, old = name.partition("_")
    if name in ("BINARY_OP", "COMPARE_OP"):
        stem = _SYMBOLS[value if name == "COMPARE_OP" else each.argrepr]
        return _apply(getattr(operator, f"__{stem}__"), 0, 1) + _TRUTH * each.argrepr.startswith(
            "bool"
        )
    if family in ("BINARY", "INPLACE"):
        stem = "i" * (family == "INPLACE") + _OLD_NAMES.get(old, old.lower())
        return _apply(getattr(operator, f"__{stem}__"), 0, 1)
    if name in ("IS_OP", "CONTAINS_OP"):
        test = operator.is_ if name == "IS_OP" else operator.contains
        return _apply(test, 1, 0) + _apply(operator.not_, 0) * number
    if name == "CONVERT_VALUE":
        return _apply(_CONVERSIONS[number], 0)
    if name == "FORMAT_VALUE":
        convert = _SWAP + _apply(_CONVERSIONS[number & 3], 0) + _SWAP if number & 3 else []
        return _const("") * (not number & 4) + convert + _apply(format, 0, 1)
    return None


def _builder(name: str, number: int, *_: Any) -> list[Operation] | None:
    packed: list[Operation] = [("build", (tuple, number))]
    if name in _ADD_TO:
        return [("copy", number + 1), *_apply(_ADD_TO[name], 1, 0), *_POP]
    match name:
        case "COPY" | "SWAP":
            return [(name.lower(), number)]
        case "BUILD_TUPLE":
            return packed
        case "BUILD_LIST":
            return [("build", (list, number))]
        case "BUILD_SLICE":
            return [("build", (lambda bounds: slice(*bounds), number))]
        case "BUILD_SET":
            return packed + _apply(set, 0)
        case "BUILD_STRING":
            return packed + _const("") + _apply(str.join, 1, 0)
        case "BUILD_MAP":
            return [("build", (tuple, 2 * number)), *_apply(primitives.dict_of, 0)]
        case "BUILD_CONST_KEY_MAP":
            return [("build", (_interleave, number + 1)), *_apply(primitives.dict_of, 0)]
        case "MAP_ADD":
            return [("copy", number + 2), *_apply(operator.setitem, 2, 0, 1), *_POP]
        case "UNPACK_SEQUENCE" | "UNPACK_EX":
            counts = (number & 255, number >> 8) if name == "UNPACK_EX" else (number, None)
            return [*_const(counts), *_apply(primitives.unpack, 0, 1), ("spread", None)]
    return None


def _interleave(values_then_keys: list[Any]) -> tuple[Any, ...]:
    *values, keys = values_then_keys
    return tuple(item for pair in zip(keys, values, strict=True) for item in pair)


def _control_flow(name: str, number: int, to: Any, each: dis.Instruction) -> list[Operation] | None:
    jump = "jump_if_false" if "FALSE" in name or "NOT_" in name else "jump_if_true"
    if name.startswith("POP_JUMP"):
        test = _const(None) + _apply(operator.is_, 0, 1) if "NONE" in name else _TRUTH
        return [*test, (jump, to)]
    if name.endswith("_OR_POP"):
        return [*_DUP, *_TRUTH, (jump, to), *_POP]
    if name.startswith(("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE")):
        return [("jump", to)]
    match name:
        case "JUMP_IF_NOT_EXC_MATCH":
            return [*_apply(primitives.exception_matches, 0, 1), (jump, to)]
        case "FOR_ITER":
            return [*_NEXT_ITEM, ("jump_if_exhausted", to)]
        case "SEND":
            return [("send", to)]
        case "YIELD_FROM":
            return [("send", each.offset + 2), ("yield_value", None), ("jump", each.offset)]
        case "SETUP_FINALLY":
            return [*_NULL, ("setup", to), *_POP]
        case "SETUP_WITH":
            return [*_ENTER, ("setup", to)]
        case "RETURN_CONST":
            return [*_const(to), ("return_value", None)]
        case "RAISE_VARARGS":
            return [*_apply(primitives.raise_exception, *range(number)), ("reraise", None)]
    return None


def _call(name: str, number: int, keywords: Any, _: Any) -> list[Operation] | None:
    """A call pops a number of stack slots: the callable, perhaps a NULL, and the arguments."""
    slots = 1 if VERSION == (3, 10) else 2

    def with_part(part: str) -> list[Operation]:
        return _const(part) + _apply(primitives.with_part, 1, 2, 0)

    match name:
        case "CALL":
            return [("call", (number + 2, keywords))]
        case "CALL_FUNCTION" | "CALL_METHOD":
            return [("call", (number + 1 + (name == "CALL_METHOD"), ()))]
        case "CALL_KW" | "CALL_FUNCTION_KW":
            return [("call", (number + slots, None))]
        case "CALL_FUNCTION_EX":
            return [*_NULL * (VERSION < (3, 14) and not number & 1), ("call_unpacked", slots)]
        case "MAKE_FUNCTION":
            made = _GLOBALS + _apply(primitives.make_function, 0, 1)
            made = _SWAP + made + with_part("__qualname__") if VERSION == (3, 10) else made
            parts = (with_part(part) for flag, part in _FUNCTION_PARTS.items() if number & flag)
            return made + [operation for part in parts for operation in part]
        case "SET_FUNCTION_ATTRIBUTE":
            return with_part(_FUNCTION_PARTS.get(number, "__annotate__"))
    return None


def decode(code: CodeType) -> Code:
    return _decode(code, code.co_filename)  # equal code objects may come from different files


@functools.lru_cache(maxsize=4096)
def _decode(code: CodeType, _: str) -> Code:
    return Code(code)


@functools.lru_cache(maxsize=4096)
def fingerprint(code: CodeType) -> str:
    """A digest of what the code does. It leaves out the file, the line numbers and the name."""

    def describe(constant: Any) -> Any:
        if isinstance(constant, CodeType):
            return fingerprint(constant)
        return sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant

    parts = (
        (code.co_code, getattr(code, "co_exceptiontable", None)),
        [describe(constant) for constant in code.co_consts],
        (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars),
        (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags),
    )
    return hashlib.sha256(repr(parts).encode()).hexdigest()
