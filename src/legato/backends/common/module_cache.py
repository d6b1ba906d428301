"""Compiled kernels in this process. Each is loaded once, and unloaded when nothing needs it."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from legato._util.lru import Lru

# Kernels that stay loaded with no program to use them, since the next is often much like the last.
_RECENT = 256


@dataclass(frozen=True, eq=False)
class Module:
    """Whoever launches a kernel of `handle` must hold this until the launch is queued."""

    handle: Any
    nbytes: int


class Modules:
    """`unload` is called from a finalizer."""

    def __init__(self, load: Callable[[bytes], Any], unload: Callable[[Any], object]) -> None:
        self._load, self._unload = load, unload
        self._loaded: weakref.WeakValueDictionary[str, Module] = weakref.WeakValueDictionary()
        self._recent: Lru[Module] = Lru(_RECENT, lambda module: module.nbytes)

    @property
    def nbytes(self) -> int:
        return sum(module.nbytes for ref in self._loaded.valuerefs() if (module := ref()))

    def get(
        self, sources: Iterable[str], compile: Callable[[list[str]], Mapping[str, bytes]]
    ) -> dict[str, Module]:
        """The module of each source. `compile` gives the binaries of those that are not loaded."""
        known = {source: self._loaded.get(source) for source in sources}
        modules = {source: module for source, module in known.items() if module}
        missing = [source for source in known if source not in modules]
        for source, binary in compile(missing).items() if missing else ():
            modules[source] = self._loaded[source] = module = Module(
                self._load(binary), len(binary)
            )
            weakref.finalize(module, self._unload, module.handle).atexit = False
        for source, module in modules.items():
            if not self._recent.find(source):
                self._recent.keep(source, module)
        return modules
