"""The format of a cache entry: one JSON file, and its larger parts as files named by SHA-256.

A winner's files, where CODE and REST are digests of the parts of its Key:

    v1/winners/CODE/REST/VARIANT.json
    v1/winners/CODE/REST/SHA256.graph, SHA256.artifact, ...
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autofuse._cache.keys import Key, digest

FORMAT = 1
#: The kinds of entry: a race's result, a call that was recorded to be raced later, and a Trace.
WINNER, RECORDING, TRACE = KINDS = "winner", "recording", "trace"
#: The kinds that the commands list and count. They export and prune traces silently.
LISTED = (WINNER, RECORDING)
MAX_JSON_BYTES = 16 << 20
MAX_PART_BYTES = 1 << 30

_BODY = ("kind", "key", "variant", "parts", "content")
_HEX = re.compile(r"[0-9a-f]{32,64}")
_PART_NAME = re.compile(r"[a-z_]{1,32}")


class Damaged(Exception):
    """A file is missing, or is not what was written."""


class Newer(Exception):
    """A later release wrote this file. It must be left as it is."""


@dataclass(frozen=True)
class Entry:
    kind: str
    key: Key
    #: A digest of what sets it apart from other entries with its key. That is the Graph and the
    #: thread count, or the text of a Trace.
    variant: str
    #: The SHA-256 of each part, by its name. A part is a file, such as "graph" or "artifact".
    parts: dict[str, str]
    #: The fields that docs/cache.md lists. Every entry has "call", which names it for people.
    content: dict[str, Any]
    #: Where it was read from.
    path: Path = Path()

    @staticmethod
    def new(
        kind: str, key: Key, variant: Any, content: dict[str, Any], parts: Mapping[str, bytes]
    ) -> Entry:
        checksums = {name: hashlib.sha256(data).hexdigest() for name, data in parts.items()}
        return Entry(kind, key, digest(variant)[:32], checksums, content)

    @staticmethod
    def read(path: Path) -> Entry:
        """Raises Damaged or Newer, or OSError if the file cannot be read at all."""
        return Entry.parse(_read(path, MAX_JSON_BYTES), path)

    @staticmethod
    def parse(text: bytes, path: Path) -> Entry:
        try:
            document = json.loads(text)
            if document["format"] > FORMAT:
                raise Newer(f"it has format {document['format']}, and this release reads {FORMAT}")
            body = {name: document[name] for name in _BODY}
            if document["format"] != FORMAT or document["checksum"] != digest(body):
                raise Damaged("it does not match its checksum")
            entry = Entry(**{**body, "key": Key(**body["key"])}, path=path)
            # These become file names, so an archive must not be able to choose them freely.
            if not (
                entry.kind in KINDS
                and all(map(_HEX.fullmatch, (entry.key.code, entry.variant, *entry.parts.values())))
                and all(map(_PART_NAME.fullmatch, entry.parts))
                and isinstance(entry.content["call"], str)
            ):
                raise Damaged("it holds a name that the format does not allow")
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise Damaged("it is cut short, or is not an entry") from None
        return entry

    def to_bytes(self) -> bytes:
        document = {"format": FORMAT, "checksum": self.checksum, **self._body()}
        return json.dumps(document, indent=1, allow_nan=False).encode()

    def _body(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _BODY} | {"key": dataclasses.asdict(self.key)}

    @property
    def checksum(self) -> str:
        return digest(self._body())

    @property
    def place(self) -> Path:
        """Its JSON file within a cache. The Store adds `+` if a newer format has that name."""
        return folder_of(self.kind, self.key) / f"{self.variant}.json"

    @property
    def id(self) -> str:
        """The short name by which the commands show and select it."""
        return digest(self.place.as_posix())[:12]

    @property
    def function(self) -> str:
        return function_of(self.content["call"])

    def file_of(self, part: str) -> str:
        return f"{self.parts[part]}.{part}"

    def part(self, name: str) -> bytes:
        try:
            data = _read(self.path.with_name(self.file_of(name)), MAX_PART_BYTES)
        except FileNotFoundError:
            raise Damaged(f"its {name} is missing") from None
        return self.checked(name, data)

    def checked(self, name: str, data: bytes) -> bytes:
        if hashlib.sha256(data).hexdigest() != self.parts[name]:
            raise Damaged(f"its {name} does not match its checksum")
        return data

    def all_parts(self) -> dict[str, bytes]:
        return {name: self.part(name) for name in self.parts}


def top_folder(kind: str) -> Path:
    return Path(f"v{FORMAT}", f"{kind}s")


def folder_of(kind: str, key: Key) -> Path:
    return top_folder(kind) / key.folder


def function_of(call: str) -> str:
    return call.partition("(")[0]


def _read(path: Path, limit: int) -> bytes:
    if path.stat().st_size > limit:
        raise Damaged(f"{path.name} is larger than {limit >> 20} MiB")
    return path.read_bytes()
