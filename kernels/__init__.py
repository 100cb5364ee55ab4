"""A gallery of PDE kernels, written as scientists write PyTorch. Each module runs as a script."""

from typing import TYPE_CHECKING, Any

from kernels.case import Case

if TYPE_CHECKING:
    from kernels.gallery import GALLERY

__all__ = ["GALLERY", "Case"]


def __getattr__(name: str) -> Any:
    # Lazy, so that `python -m kernels.heat` does not import its own module twice.
    if name == "GALLERY":
        from kernels.gallery import GALLERY

        return GALLERY
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
