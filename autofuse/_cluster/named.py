"""Imports a function that the user names on the command line, as FILE.py:NAME or MODULE:NAME."""

from __future__ import annotations

import difflib
import functools
import importlib
import importlib.util
import operator
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from autofuse._errors import BadRequest, summarise


@dataclass(frozen=True)
class Named:
    """A reference to a function. Only the names are sent to other nodes, which import it again."""

    #: A file's path, or a module's name.
    module: str
    name: str

    @staticmethod
    def parse(text: str, beside: Named | None = None) -> Named:
        """A bare NAME is looked up in the module of `beside`."""
        module, _, name = (part.strip() for part in text.rpartition(":"))
        module = module.rstrip(":") or (beside.module if beside else "")
        name = name.removesuffix("()")
        if not module or not name:
            raise BadRequest(f"name a function as FILE.py:NAME or MODULE:NAME, not {text!r}")
        if module.endswith(".py") or os.sep in module:
            module = os.path.abspath(os.path.expanduser(module))
        return Named(module, name)

    def load(self) -> Callable[..., Any]:
        module = _imported(self.module)
        try:
            found = operator.attrgetter(self.name)(module)
        except AttributeError:
            close = difflib.get_close_matches(self.name, vars(module), n=1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise BadRequest(f"{self.module} has no {self.name!r}.{hint}") from None
        if not callable(found):
            raise BadRequest(f"{self.name!r} in {self.module} is not a function")
        return found


@functools.cache
def _imported(module: str) -> ModuleType:
    is_file = os.path.isabs(module)
    if is_file and not (module.endswith(".py") and os.path.isfile(module)):
        raise BadRequest(f"there is no Python file {module}")
    # The folders that `python FILE.py` and `python -m MODULE` would search.
    sys.path[:0] = [os.path.dirname(module)] * is_file + [os.getcwd()]
    arguments, sys.argv = sys.argv, [module]  # a script may parse them as it is imported
    try:
        return _from_file(Path(module)) if is_file else importlib.import_module(module)
    except (Exception, SystemExit) as error:
        raise BadRequest(f"importing {module} raised {summarise(error)}") from None
    finally:
        sys.argv = arguments


def _from_file(path: Path) -> ModuleType:
    if (path.parent / "__init__.py").exists():  # its imports may be relative
        top = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
        parts = path.relative_to(top).with_suffix("").parts
        if all(part.isidentifier() for part in parts):
            sys.path[0] = str(top)
            sys.path.append(str(path.parent))
            return importlib.import_module(".".join(parts))
    name = path.stem
    while name in sys.modules:
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
