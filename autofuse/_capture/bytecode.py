"""List everything that a code object can read from outside, or refuse it."""

from __future__ import annotations

import dis
import functools
import hashlib
import itertools
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

from autofuse._capture.allowed import words
from autofuse._capture.refusal import Location, Refusal

# Python 3.10 to 3.14. These only move values about, compute, branch, or call what is on the stack.
_HARMLESS = words(
    """
    CACHE CALL CALL_FUNCTION CALL_FUNCTION_EX CALL_FUNCTION_KW CALL_INTRINSIC_1 CALL_KW CALL_METHOD
    COMPARE_OP CONTAINS_OP CONVERT_VALUE COPY COPY_FREE_VARS DELETE_FAST DELETE_SUBSCR DICT_MERGE
    DICT_UPDATE DUP_TOP DUP_TOP_TWO END_FOR EXTENDED_ARG FORMAT_SIMPLE FORMAT_VALUE
    FORMAT_WITH_SPEC FOR_ITER GEN_START GET_ITER KW_NAMES LIST_APPEND LIST_EXTEND
    LIST_TO_TUPLE LOAD_ASSERTION_ERROR LOAD_CLOSURE LOAD_COMMON_CONSTANT LOAD_CONST LOAD_SMALL_INT
    MAKE_CELL MAKE_FUNCTION MAP_ADD NOP NOT_TAKEN POP_ITER POP_TOP PRECALL PUSH_NULL RAISE_VARARGS
    RERAISE RESUME RETURN_CONST RETURN_GENERATOR RETURN_VALUE SET_FUNCTION_ATTRIBUTE STORE_SLICE
    STORE_SUBSCR SWAP TO_BOOL UNPACK_EX UNPACK_SEQUENCE YIELD_VALUE
    BUILD_CONST_KEY_MAP BUILD_LIST BUILD_MAP BUILD_SLICE BUILD_STRING BUILD_TUPLE
    """
)
_HARMLESS_FAMILIES = tuple(
    words("BINARY_ INPLACE_ JUMP_ LOAD_FAST POP_JUMP_ ROT_ STORE_FAST UNARY_")
)
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_EXCEPTION_MATCHES = ("CHECK_EG_MATCH", "CHECK_EXC_MATCH", "JUMP_IF_NOT_EXC_MATCH")
_EXPLANATIONS = {
    ("BEFORE_WITH", "SETUP_WITH", "LOAD_SPECIAL"): "it uses a `with` block",
    ("PUSH_EXC_INFO", "SETUP_FINALLY"): "it uses a `try` block",
    ("IMPORT_NAME",): "it imports a module",
    ("STORE_ATTR", "DELETE_ATTR"): "it changes the attribute `{}`",
    ("STORE_GLOBAL", "DELETE_GLOBAL"): "it changes the global `{}`",
    ("STORE_DEREF", "DELETE_DEREF"): "it changes the enclosing variable `{}`",
}


class Read(NamedTuple):
    """A global or enclosing variable, with the attributes that are taken from it at once."""

    is_global: bool
    name: str
    attributes: tuple[str, ...]


@dataclass
class Scan:
    reads: dict[Read, Location] = field(default_factory=dict)
    #: Attributes taken from anything else.
    attributes: dict[str, Location] = field(default_factory=dict)
    strings: set[str] = field(default_factory=set)
    #: Whether it uses `is`, other than with a constant such as None.
    tests_identity: bool = False


def scan(code: CodeType) -> Scan:
    found = Scan()
    _scan_into(found, code, frozenset(code.co_freevars))
    return found


def _scan_into(found: Scan, code: CodeType, enclosing: frozenset[str]) -> None:
    instructions = _located_instructions(code)
    position = 0
    while position < len(instructions):
        instruction, location = instructions[position]
        position += 1
        op, argument = instruction.opname, instruction.argval
        if op == "LOAD_GLOBAL" or (op == "LOAD_DEREF" and argument in enclosing):
            attributes = []
            while _continues_chain(instructions[position][0]):
                attributes.append(instructions[position][0].argval)
                position += 1
            found.reads.setdefault(Read(op == "LOAD_GLOBAL", argument, tuple(attributes)), location)
        elif op == "IS_OP":
            found.tests_identity |= instructions[position - 2][0].opname != "LOAD_CONST"
        elif op in _ATTRIBUTE_LOADS:
            found.attributes.setdefault(argument, location)
        elif op in ("LOAD_DEREF", "STORE_DEREF", "DELETE_DEREF") and argument not in enclosing:
            continue
        elif op not in _HARMLESS and not op.startswith(_HARMLESS_FAMILIES):
            raise Refusal(_explain(op, argument), location)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            _scan_into(found, constant, enclosing & frozenset(constant.co_freevars))
        elif isinstance(constant, str):
            found.strings.add(constant)


def _continues_chain(instruction: dis.Instruction) -> bool:
    # A jump can bring another object to the same attribute: `(a if c else b).x`.
    return instruction.opname in _ATTRIBUTE_LOADS and not instruction.is_jump_target


def _located_instructions(code: CodeType) -> list[tuple[dis.Instruction, Location]]:
    lines = {offset: line for start, stop, line in code.co_lines() for offset in range(start, stop)}
    located = []
    # Compiler-made instructions, such as the entry to an exception handler, have no line.
    line = code.co_firstlineno
    for instruction in reversed(list(dis.get_instructions(code))):
        line = lines.get(instruction.offset) or line
        if instruction.opname != "EXTENDED_ARG" or instruction.is_jump_target:
            located.append((instruction, Location(code.co_filename, line)))
    return located[::-1]


def _explain(op: str, argument: Any) -> str:
    for ops, explanation in _EXPLANATIONS.items():
        if op in ops:
            return explanation.format(argument)
    return f"it uses the Python instruction {op}"


def loaded_constants(code: CodeType) -> list[Any]:
    """Those that the code uses. Rewritten code may keep others."""
    return [each.argval for each in dis.get_instructions(code) if each.opname.endswith("_CONST")]


def catches_exceptions(code: CodeType) -> bool:
    """Whether it has an `except` clause or `contextlib.suppress`, not just `with` or `finally`."""
    if "suppress" in code.co_names:
        return True
    instructions = list(dis.get_instructions(code))
    if any(instruction.opname in _EXCEPTION_MATCHES for instruction in instructions):
        return True
    # A bare `except` is a handler that begins by dropping the exception.
    handlers = {each.argval for each in instructions if each.opname == "SETUP_FINALLY"}  # 3.10
    return any(
        each.opname == "POP_TOP" and (before.opname == "PUSH_EXC_INFO" or each.offset in handlers)
        for before, each in itertools.pairwise(instructions)
    )


@functools.lru_cache(maxsize=1024)
def fingerprint(code: CodeType) -> str:
    """A digest of what the code does. It leaves out the file, the line numbers and the name."""

    def describe(constant: Any) -> Any:
        if isinstance(constant, CodeType):
            return fingerprint(constant)
        if isinstance(constant, frozenset):
            return sorted(map(repr, constant))
        return constant

    parts = (
        code.co_code,
        [describe(constant) for constant in code.co_consts],
        (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars),
        (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags),
    )
    return hashlib.sha256(repr(parts).encode()).hexdigest()
