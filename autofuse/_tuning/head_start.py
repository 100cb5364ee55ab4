"""The former home of two functions of `allowances.py`."""

from autofuse._tuning.allowances import has_memory, has_spare_core

__all__ = ["has_memory", "has_spare_core"]
