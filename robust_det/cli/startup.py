"""Settings that shorten a command. They hold for the whole process, so the library never makes them."""

import ctypes
import gc
import logging
import os
import platform
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec

_TRIM_THRESHOLD = -1  # both from glibc's malloc.h
_MMAP_MAX = -4
# Their `__init__` import every attack and estimator, and with those scikit-learn, pandas and numba.
_ART_PACKAGES = (
    "art",
    "art.attacks",
    "art.defences",
    "art.estimators",
    "art.estimators.classification",
    "art.estimators.object_detection",
)


def keep_freed_memory() -> None:
    """Stop glibc from returning each large tensor's memory, whose pages would then fault in again."""
    is_configured = any(name.startswith("MALLOC_") for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_configured:
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_MAX, 0)
        libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)


@contextmanager
def quick_imports() -> Iterator[None]:
    """Speed up the block that first imports torch and ART.

    The block may import single modules of ART, such as those of its base classes, without the
    packages around them. Code that later needs more of ART imports it as usual.
    """
    if "art" in sys.modules:
        yield
        return
    packages = _UnfinishedPackages(_ART_PACKAGES)
    logging.getLogger("art").addHandler(logging.NullHandler())  # as its `__init__` does
    gc.disable()  # imports make a million objects that stay, and each collection visits them all
    try:
        yield
        import_module("art.defences.postprocessor")  # which an estimator's constructor imports
    finally:
        gc.freeze()
        gc.enable()
        packages.withdraw()


class _UnfinishedPackages(MetaPathFinder):
    """Packages that count as imported, though their `__init__` has not run."""

    def __init__(self, names: Iterable[str]) -> None:
        self._specs: dict[str, ModuleSpec] = {}
        for name in names:
            if (spec := find_spec(name)) is None:
                raise ModuleNotFoundError(f"{name} is missing; install robust_det again")
            sys.modules[name] = module_from_spec(spec)
            self._specs[name] = spec

    def withdraw(self) -> None:
        """Make the next import of each package run its `__init__`, in the module that holds its submodules."""
        for name, spec in self._specs.items():
            package = sys.modules.pop(name)
            spec.loader.create_module = lambda _, package=package: package  # type: ignore[method-assign, union-attr, misc]
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:  # type: ignore[override]
        return self._specs.get(name)
