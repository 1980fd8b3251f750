"""Keeps every name importable from where the first release, commit 74360fb, had it.

Nothing in the project imports through here. An old path gives the real object, with a
`DeprecationWarning` unless that object is public.
"""

import contextlib
import importlib
import json
import operator
import pkgutil
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from vllm_kvevict._compat.names import HOMES, LEFT

ROOT = "vllm_kvevict."


def _into(folder: str, old: str, names: str) -> dict[str, str]:
    return {f"{ROOT}{old}{name}": f"{ROOT}{folder}.{name}" for name in names.split()}


MOVED = {
    f"{ROOT}kernels": f"{ROOT}cache",
    "kvevict_server.body": f"{ROOT}_compat",
    f"{ROOT}schedule": f"{ROOT}planning.timetable",
    **_into("planning", "", "locate planner protection settings values"),
    **_into("cut", "", "compaction selection"),
    **_into("cache", "kernels.", "paged queries selfcheck uneven triton_paged triton_uneven"),
    **_into("cache", "kernels.", "numba_attention numba_paged numba_support numba_tile"),
    **_into("engine.frontend", "engine.", "admission exchange outputs prompts switch"),
    **_into("engine.scheduling", "engine.", "manager probe scheduler stats"),
    **_into("engine.worker", "engine.", "audit evictor layers stopwatch"),
}
"""Modules, from old to new."""

PUBLIC = ("ServerSettings", "SettingError", "Settings", "Usage", "read_request", "read_server")
EVICTOR = {
    "queries": "recorder.queries",
    "recording": "recorder.recording",
    "hidden": "addressing.lengths.unread",
    "hidden_on_host": "addressing.lengths.unread_on_host",
    **{
        name: f"addressing.{name}" for name in ("evicted", "uneven_capacity", "attending", "tables")
    },
    **{name: f"bank.{name}" for name in ("scales", "output_metric")},
    **{name: f"cutter.{name}" for name in ("held", "compactor", "stopwatch", "block_size")},
}
"""Attributes of `Evictor` that its parts now have."""
NEVER = 2**62


def _warn(old: str) -> None:
    message = f"{old} is internal and has moved. docs/api.md lists what programs may use."
    warnings.warn(message, DeprecationWarning, stacklevel=3)


def install() -> None:
    """What each front-end module's `install` did is now a stage of the table of patches."""
    from vllm_kvevict.engine import patches

    patches.apply(patches.Stage.PLUGIN)
    patches.install(patches.Stage.FRONT_END)


def read_body(raw: bytes, http: Any) -> None:
    """The server now reads the fields from the body that vLLM has parsed."""
    with contextlib.suppress(ValueError, RecursionError):
        http.read(body := json.loads(raw))
        http.beam_search = isinstance(body, dict) and body.get("use_beam_search") in (True, "true")


def evictor_attribute(evictor: object, name: str) -> object:
    if name not in EVICTOR:
        raise AttributeError(f"'Evictor' object has no attribute {name!r}")
    _warn(f"Evictor.{name}")
    return operator.attrgetter(EVICTOR[name])(evictor)


def _elsewhere(module: str, name: str) -> object:
    if name not in LEFT.get(module, "").split():
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    home = next(home for home, names in HOMES.items() if name in names.split())
    home = home if ":" in home else f"{home}:{name}"
    return pkgutil.resolve_name(ROOT[:-1] + home if home.startswith(".") else home)


class _Moved(ModuleType):
    """Reads and writes go to the new module, so that patching the old path still has its effect."""

    def _new(self) -> ModuleType:
        return importlib.import_module(MOVED[self.__name__])

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        """Patching tools look here to see whether to restore a name, or to delete it."""
        return vars(self._new())

    def __getattr__(self, name: str) -> object:
        if name == "__all__":
            return [each for each in dir(self) if not each.startswith("_")]
        new = self._new()
        if name.startswith("__") or f"{self.__name__}.{name}" in MOVED:
            raise AttributeError(name)
        found = getattr(new, name) if hasattr(new, name) else _elsewhere(self.__name__, name)
        if name not in PUBLIC:
            _warn(f"{self.__name__}.{name}")
        return found

    def __setattr__(self, name: str, value: object) -> None:
        if name.startswith("__") or isinstance(value, _Moved):
            super().__setattr__(name, value)
        else:
            setattr(self._new(), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._new(), name)

    def __dir__(self) -> list[str]:
        return [*dir(self._new()), *LEFT.get(self.__name__, "").split()]


class _MovedLoader(Loader):
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Moved(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """The new module is imported when it is first used."""


class _StayedLoader(SourceFileLoader):
    """For a module that kept its path, but not all of its names."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module).setdefault("__getattr__", _fallback(module.__name__))


def _fallback(module: str) -> Callable[[str], object]:
    def find(name: str) -> object:
        found = _elsewhere(module, name)
        _warn(f"{module}.{name}")
        return found

    return find


class _Finder(MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in MOVED:
            return ModuleSpec(name, _MovedLoader(), is_package=name == f"{ROOT}kernels")
        if name in LEFT and (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = _StayedLoader(name, spec.origin)
            return spec
        return None


sys.meta_path.insert(0, _Finder())
