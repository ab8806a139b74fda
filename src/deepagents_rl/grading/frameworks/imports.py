"""Calling a function as soon as a module has been imported, before the importer can use it."""

import sys
from importlib.util import find_spec
from typing import Any


class AfterImport:
    """A finder for `sys.meta_path`. It leaves the search to the others, and wraps the loader that they find."""

    def __init__(self) -> None:
        self._waiting = {}  # type: Any
        self._searching = False

    def call(self, name: str, function: Any) -> None:
        if name in sys.modules:
            function(sys.modules[name])
        else:
            self._waiting[name] = function

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if self._searching or name not in self._waiting:
            return None
        self._searching = True
        try:
            spec = find_spec(name)  # type: Any
        finally:
            self._searching = False
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, lambda module: self._waiting.pop(name, id)(module))
        return spec


class _Loader:
    def __init__(self, loader: Any, then: Any) -> None:
        self._loader, self._then = loader, then

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._then(module)
