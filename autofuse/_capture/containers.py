"""Proxies for external dicts and lists. They guard what is read, and turn writes into effects.

Only the entries that the call touches are guarded, so a log may grow and a module may gain globals.
"""

from __future__ import annotations

import collections
import operator
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

from autofuse._capture.constants import MAX_LENGTH, is_constant
from autofuse._capture.library import words
from autofuse._capture.primitives import NULL
from autofuse._capture.proxies import ObjectProxy, ProxyContext, Symbol, leaves, pin
from autofuse._capture.refusal import Split
from autofuse._graph.graph import Ref

#: Gives the step or constant that holds a value after the Graph has run.
Build = Callable[[Any], Any]
#: Up to this length, each length of a container gets a trace of its own. That suits the history of
#: a multistep method, which grows for a few steps.
SHORT = 5


class ContainerProxy:
    """The base class of these proxies. `write_back` records the call's changes as effects."""

    #: The methods that the traced code may call.
    methods: frozenset[str]

    def __init__(self, context: ProxyContext, ref: Ref, label: str) -> None:
        self.context, self.ref, self.label = context, ref, label
        self.kind = type(context.program[ref])

    def stored_length(self) -> Any:
        return self.context.read(f"len({self.label})", "length", self.ref)

    def _contents(self) -> tuple[Any, ...]:
        is_short = len(self.context.program[self.ref]) <= SHORT
        program = self.context.program
        is_filled = id(program[self.ref]) in self.context.hints.varying and not is_short
        if is_filled and program.check("gt", program.add("length", self.ref), SHORT):
            cause = f"it reads all of `{self.label}`, which a loop has filled"
            raise Split(cause, "That is usual after a loop, and needs no change")
        if not is_short and pin(self.stored_length()) > MAX_LENGTH:
            cause = f"it reads all of `{self.label}`, which has over {MAX_LENGTH} items"
            raise Split(cause, "Keep the items in one tensor")
        return self.context.read(self.label, "call", self.context.operand(tuple), self.ref)

    def _call_later(self, name: str, *args: Any) -> None:
        program = self.context.program
        program.add_effect("call", program.add_effect("attribute", self.ref, name), *args)

    def __repr__(self) -> str:
        raise Split(f"it turns `{self.label}` into text")


class DictProxy(ContainerProxy, MutableMapping[Any, Any]):
    """An external dict, which may be an object's `__dict__` or a module's globals."""

    methods = words("get items keys pop setdefault update values copy")

    def __init__(
        self, context: ProxyContext, ref: Ref, label: str, key_format: str = "{}[{!r}]"
    ) -> None:
        super().__init__(context, ref, label)
        self.key_format = key_format
        #: The entries that were read, as they were before the call, with NULL for a missing key.
        #: The key NULL means that the length, or whether a key is present, has been read.
        self.seen: dict[Any, Any] = {}
        self.changes: dict[Any, Any] = {}
        self._deleted: set[Any] = set()
        self._keys: tuple[Any, ...] | None = None
        #: Stores under keys that change from call to call.
        self._unresolved: list[tuple[Any, Any]] = []

    def key_label(self, key: Any) -> str:
        return self.key_format.format(self.label, key)

    def _is_fixed(self, key: Any) -> bool:
        """Whether the key is a constant. Any other key is looked up again on each call."""
        if self._unresolved:
            cause = f"it reads `{self.label}` after storing in it under a key that changes"
            raise Split(cause, "Read before storing")
        if not is_constant(key) and self.is_changed:
            cause = f"it looks up a changing key in `{self.label}` after storing in it"
            raise Split(cause, "Read before storing")
        return is_constant(key)

    @property
    def is_changed(self) -> bool:
        return bool(self.changes or self._deleted or self._unresolved)

    def could_see(self, other: DictProxy) -> bool:
        """Whether the changes to `other` would affect this proxy, if both were the same dict."""
        changed = {*other.changes, *other._deleted}
        touched = {*self.seen, *self.changes, *self._deleted}
        is_whole = self._keys is not None or NULL in self.seen or self._unresolved
        return bool(is_whole or other._unresolved or changed & touched)

    def __contains__(self, key: Any) -> bool:
        if self._is_fixed(key) and (key in self.changes or key in self._deleted):
            return key in self.changes
        self.seen.setdefault(NULL, NULL)
        return self.context.program.check("contains", self.ref, self.context.operand(key))

    def get(self, key: Any, default: Any = None) -> Any:
        if not self._is_fixed(key):
            operand = self.context.operand(key)
            label, changes = f"{self.label}[...]", any(type(k) is Symbol for k in leaves(key))
            if key not in self:
                return default
            return self.context.read(label, "item", self.ref, operand, changes=changes)
        if key in self.changes or key in self._deleted:
            return self.changes.get(key, default)
        if key not in self.seen:
            program, operand = self.context.program, self.context.operand(key)
            is_there = key in program[self.ref]
            # Otherwise the read itself fails if the key is gone.
            if not is_there or self.kind is collections.defaultdict:
                program.check("contains", self.ref, operand)
            label = self.key_label(key)
            self.seen[key] = (
                self.context.read(label, "item", self.ref, operand) if is_there else NULL
            )
        return default if self.seen[key] is NULL else self.seen[key]

    def __getitem__(self, key: Any) -> Any:
        if (value := self.get(key, NULL)) is not NULL:
            return value
        if self.kind is collections.defaultdict:
            raise Split(
                f"the defaultdict `{self.label}` makes a new entry", "Add the key beforehand"
            )
        raise KeyError(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        if self._unresolved or not is_constant(key):
            self.context.operand(key)
            self._unresolved.append((key, value))
        elif self.seen.get(key, NULL) is value and key not in self._deleted:
            self.changes.pop(key, None)  # as in `self.u += du`
        else:
            self.changes[key] = value
            self.context.note_store(self.key_label(key), value)

    def __delitem__(self, key: Any) -> None:
        if (old := self.get(key := pin(key), NULL)) is NULL:
            raise KeyError(key)
        # Deleting such an object has an effect. Older torch leaves inference mode in this way.
        if type(old) is ObjectProxy and (
            hasattr(old.kind, "__del__") or old.kind.__module__ == "torch._C"
        ):
            raise Split(f"it deletes `{old.label}`, which has a finaliser")
        self.changes.pop(key, None)
        self._deleted.add(key)

    def _current_keys(self) -> list[Any]:
        self._is_fixed(None)
        if self._keys is None:
            self._keys = pin(self._contents())
            if not is_constant(self._keys):
                raise Split(
                    f"the keys of `{self.label}` are objects", "Use numbers or strings as keys"
                )
        kept = [key for key in self._keys if key not in self._deleted]
        return list(dict.fromkeys([*kept, *self.changes]))

    def __iter__(self) -> Iterator[Any]:
        keys = self._current_keys()
        for key in keys:
            yield key
            if self._current_keys() != keys:
                raise Split(
                    f"it changes `{self.label}` while iterating over it", "Iterate over a copy"
                )

    def length(self) -> Any:
        if self.is_changed:
            return len(self._current_keys())
        self.seen.setdefault(NULL, NULL)
        return self.stored_length()

    def __len__(self) -> int:
        return pin(self.length())

    def copy(self) -> dict[Any, Any]:
        if self.kind is not dict:
            raise Split(f"it copies a {self.kind.__name__}", "Use a plain dict")
        return dict(self)

    def __eq__(self, other: object) -> bool:
        return self.copy() == (other.copy() if isinstance(other, DictProxy) else other)

    def write_back(self, build: Build) -> None:
        for key in self._deleted:
            self._call_later("pop", build(key), None)
        for key, value in (*self.changes.items(), *self._unresolved):
            self.context.program.add_effect("set_item", self.ref, build(key), build(value))


class ListProxy(ContainerProxy):
    """An external list or deque. To append, or to use one item, guards none of the other items."""

    methods = words("append appendleft clear copy count extend index insert pop popleft reverse")

    def __init__(self, context: ProxyContext, ref: Ref, label: str) -> None:
        super().__init__(context, ref, label)
        #: Once all items have been read: the items before the call, and the items now.
        self.before: tuple[Any, ...] = ()
        self._items: Any = None
        #: Until then, the method calls that have changed it.
        self._calls: list[tuple[str, tuple[Any, ...]]] = []

    @property
    def items(self) -> Any:
        if self._items is None:
            self.before = self._contents()
            if self.kind is list:
                self._items = list(self.before)
            else:
                limit = self.context.program.check("field", self.ref, "maxlen")
                self._items = collections.deque(self.before, limit)
            for name, args in self._calls:
                getattr(self._items, name)(*args)
        return self._items

    @property
    def is_changed(self) -> bool:
        if self._items is None:
            return bool(self._calls)
        is_same = all(map(operator.is_, self._items, self.before))
        return not is_same or len(self._items) != len(self.before)

    @property
    def changes_length(self) -> bool:
        if self._items is None:
            return any(name != "__setitem__" for name, _ in self._calls)
        return len(self._items) != len(self.before)

    def method(self, name: str) -> Callable[..., Any]:
        if self._items is None and name in ("append", "appendleft") and hasattr(self.kind, name):
            return lambda item, /: self._calls.append((name, (item,)))
        if self._items is None and name == "extend":
            return self._extend
        return getattr(self.items, name)

    def _extend(self, items: Any, /) -> None:
        for item in list(items) if items is self else items:
            self.method("append")(item)

    def _only_appended(self) -> bool:
        return (
            self._items is None
            and self.kind is list
            and all(name == "append" for name, _ in self._calls)
        )

    def length(self) -> Any:
        if self._items is None and not self._calls:
            return self.stored_length()
        if self._only_appended():
            return self.context.call(operator.add, self.stored_length(), len(self._calls))
        return len(self.items)

    def __len__(self) -> int:
        return pin(self.length())

    def __getitem__(self, index: Any) -> Any:
        if type(index) is int and index < 0 and self._only_appended():
            if -index <= len(self._calls):
                return self._calls[index][1][0]
            index += len(self._calls)
        elif self._items is not None or self._calls or not _is_integer(index):
            return self.items[index]
        changes = type(index) is Symbol
        label = f"{self.label}[{'...' if changes else index}]"
        return self.context.read(
            label, "item", self.ref, self.context.operand(index), changes=changes
        )

    def __setitem__(self, index: Any, value: Any) -> None:
        is_alone = type(index) is Symbol or len(self.context.program[self.ref]) > MAX_LENGTH
        if is_alone and self._items is None and not self.changes_length and _is_integer(index):
            # Fails if the index is out of range.
            self.context.program.add("item", self.ref, self.context.operand(index))
            self._calls.append(("__setitem__", (index, value)))
            return
        self.items[index] = value
        if type(index) is int:
            self.context.note_store(f"{self.label}[{index}]", value)

    def __delitem__(self, index: Any) -> None:
        del self.items[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.items)

    def __reversed__(self) -> Iterator[Any]:
        return reversed(self.items)

    def __eq__(self, other: object) -> bool:
        return self.items == (other.items if isinstance(other, ListProxy) else other)

    def write_back(self, build: Build) -> None:
        if self.changes_length:
            self.context.note_store(f"len({self.label})", -1)
        if self._items is None:
            for name, args in self._calls:
                self._call_later(name, *map(build, args))
        elif self.kind is list:
            items = build(tuple(self._items))
            self.context.program.add_effect("set_item", self.ref, slice(None), items)
        elif not self.changes_length:  # a loop may be iterating over it, so do not clear it
            for index, item in enumerate(self._items):
                self.context.program.add_effect("set_item", self.ref, index, build(item))
        else:
            items = build(tuple(self._items))
            self._call_later("clear")
            self._call_later("extend", items)


def _is_integer(index: Any) -> bool:
    value = index.value if type(index) is Symbol else index
    return is_constant(value) and hasattr(value, "__index__")
