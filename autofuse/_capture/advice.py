"""What a message tells the user to change, where several causes share the same advice."""

from __future__ import annotations

import itertools
from collections.abc import MappingView
from types import FunctionType
from typing import Any

MOVE_OUT = "If this slows the call, do it outside the decorated function"
PASS_IN = "Compute this outside the decorated function, and pass the result in"
USE_TORCH = "Use torch's functions instead, or compute this beforehand and pass the result in"
KEEP_IN_TENSOR = "Keep the value in a tensor, with torch's functions and `torch.where` for `if`"
KEEP_SHAPE = "Keep the full shape, and select with `torch.where` or multiply by a mask"
CONVERT_ARRAY = "Convert the array with `torch.tensor` once, outside the decorated function"
DRAW = "Draw with `torch.rand` or `torch.randn` without a `generator`, or pass the numbers in"
AVOID_ERROR = "If the error is expected, test for the case instead of catching it"
OUT_OF_PLACE = "Compute a new tensor instead of writing in place"
PLAIN_ARGUMENTS = "Pass only tensors, numbers, and lists or tuples of those"
ONE_GPU = "Decorate the work of each GPU separately"
SMALLER = "Decorate a smaller part of the computation"
DIFFERENTIATE_OUTSIDE = "Decorate only the forward computation, and apply autograd or vmap to that"
DECORATE_CALLBACK = "If that runs a function of yours, decorate your function instead"
_OUTPUT = "Do this outside the decorated function, or only once in many steps"
_WITH_OUTSIDE = "Put the `with` block round the call of the decorated function instead"

#: A cause with its advice.
READS_A_VALUE = "it reads a tensor's value into Python", KEEP_IN_TENSOR
DICT_VIEW = (
    "the `keys()`, `values()` or `items()` of a dict are used in Python",
    "Use a list of them",
)

#: Advice for a library that cannot be traced. The first prefix of its module's name applies.
_BY_MODULE = {
    **dict.fromkeys(("random", "numpy.random", "torch.distributions"), DRAW),
    **dict.fromkeys(("numpy", "scipy", "statistics"), USE_TORCH),
    **dict.fromkeys(("logging", "warnings", "io", "tqdm", "matplotlib", "h5py"), _OUTPUT),
    **dict.fromkeys(("torch.amp", "torch.autograd.profiler"), _WITH_OUTSIDE),
    **dict.fromkeys(("torch.autograd", "torch.func", "torch._functorch"), DIFFERENTIATE_OUTSIDE),
}


def for_module(module: str) -> str:
    name = f"{module.lstrip('_')}."
    return next((text for key, text in _BY_MODULE.items() if name.startswith(f"{key}.")), MOVE_OUT)


def still_needed(kind: type) -> tuple[str, str]:
    """The cause and the advice for an object that the trace made and cannot make again."""
    if issubclass(kind, MappingView):
        return DICT_VIEW
    return f"it makes an object of type {kind.__name__} that is needed after the graph", PASS_IN


def untraceable_call(callee: Any) -> tuple[str, str]:
    """The cause and the advice for a call that cannot be traced. It uses only public names."""
    name, module = _name_and_module(callee)
    parts = [part for part in name.split(".") if not part.startswith("__")]
    is_public = bool(parts) and not any(part.startswith(("_", "<")) for part in parts)
    packages = module.lstrip("_").split(".")
    public = list(itertools.takewhile(lambda package: not package.startswith("_"), packages))
    if module in ("builtins", "__main__"):
        what = f"`{'.'.join(parts) or name}`"
    elif not is_public:
        what = f"code of `{'.'.join(public)}`"
    elif public == packages:
        what = f"`{'.'.join(public + parts)}`"
    else:
        what = f"`{'.'.join(parts)}` of `{'.'.join(public)}`"
    if name.endswith((".__enter__", ".__exit__")):
        return f"its `with` block runs {what}, which cannot be traced", _WITH_OUTSIDE
    advice = _OUTPUT if callee is print else for_module(module)
    return f"it calls {what}, which cannot be traced", advice


def _name_and_module(callee: Any) -> tuple[str, str]:
    name, module = (getattr(callee, key, None) for key in ("__qualname__", "__module__"))
    if not isinstance(name, str):  # an instance with a `__call__`
        return type(callee).__qualname__, type(callee).__module__
    if not isinstance(module, str):  # a built-in method
        owner = getattr(callee, "__objclass__", None) or getattr(callee, "__self__", None)
        module = (owner if isinstance(owner, type) else type(owner)).__module__
    # `functools.wraps` gives a library's wrapper the name of the user's function.
    home = (type(callee) is FunctionType and callee.__globals__.get("__name__")) or module
    return (name, module) if home.split(".")[0] == module.split(".")[0] else ("<wrapper>", home)
