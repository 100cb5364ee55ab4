"""Parses dtypes, devices and sweeps, in the various ways that people spell them."""

from __future__ import annotations

import ast
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from autofuse._errors import BadRequest

_DTYPES = {
    alias: getattr(torch, name)
    for name, aliases in {
        "float64": "f64 fp64 real64 real*8",
        "float32": "f32 fp32 single real32 real*4",
        "float16": "f16 fp16",
        "bfloat16": "bf16",
        "complex128": "c128",
        "complex64": "c64",
        "int64": "i64",
        "int32": "i32",
    }.items()
    for alias in aliases.split()
}
# A comma or semicolon that is not inside brackets.
_SEPARATOR = re.compile(r"[,;](?![^()\[\]]*[)\]])")
# Brackets round all of a sweep's values are dropped. In "[2,3],[4,5]" they are not such a pair.
_SEVERAL_LISTS = re.compile(r"\[[^\[]*\].")
_WORDS = {"true": True, "false": False, "none": None, "inf": float("inf")}


def dtype(given: Any) -> torch.dtype:
    if isinstance(given, torch.dtype):
        return given
    text = np.dtype(given).name if isinstance(given, (type, np.dtype)) else str(given)
    name = re.sub(r"^(torch|numpy|np)\.", "", text.strip().lower())
    found = _DTYPES.get(name, vars(torch).get(name))
    if not isinstance(found, torch.dtype):
        raise BadRequest(f"unknown dtype {given!r}: try float32, f64, double or torch.bfloat16")
    return found


def device(given: Any) -> torch.device:
    match = re.fullmatch(r"(cpu)(?::0)?|(?:cuda|gpu)(?::?(\d{1,2}))?", str(given).strip().lower())
    if not match:
        raise BadRequest(f"unknown device {given!r}: try cpu, cuda or cuda:1")
    return torch.device(match[1] or ("cuda" if match[2] is None else f"cuda:{int(match[2])}"))


def sweep(options: Iterable[str]) -> dict[str, list[Any]]:
    """Parse options such as "n=512,1024". A name that is given twice takes both lists."""
    found: dict[str, list[Any]] = {}
    for option in options:
        plain = unicodedata.normalize("NFKC", option).replace("−", "-")
        name, _, listed = (part.strip() for part in plain.partition("="))
        if listed[:1] + listed[-1:] in ("[]", "{}") and not _SEVERAL_LISTS.match(listed):
            listed = listed[1:-1]
        texts = [text.strip() for text in _SEPARATOR.split(listed) if text.strip()]
        if not name.replace("-", "_").isidentifier() or not texts:
            raise BadRequest(f"--sweep takes NAME=VALUE,VALUE, as in n=512,1024, not {option!r}")
        found.setdefault(name.replace("-", "_"), []).extend(_value(t, option) for t in texts)
    return found


def _value(text: str, option: str) -> Any:
    if re.fullmatch(r"0\d+", text):
        raise BadRequest(
            f"--sweep {option}: commas separate values, so {text} would be one of its own."
            " Write numbers as in 1024 and 0.05"
        )
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        if "=" in text or re.fullmatch(r"[-+.\de]+(\s+[-+.\de]+)+", text):
            raise BadRequest(
                f"--sweep {option}: put commas between values, and give each name its own --sweep"
            ) from None
        return text
