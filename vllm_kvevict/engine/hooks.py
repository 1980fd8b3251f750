"""Wrapping vLLM's methods where it offers no extension point."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from vllm_kvevict.version import SUPPORTED


def require(owner: Any, *names: str) -> None:
    """Stop at start-up if something private that we rely on has moved."""
    for name in names:
        if not hasattr(owner, name):
            label = getattr(owner, "__name__", type(owner).__name__)
            raise RuntimeError(f"vllm-kvevict needs {label}.{name}, as in vLLM {SUPPORTED}.")


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace `owner.name` with the decorated function, which gets the original first."""

    def install(wrapper: Callable[..., Any]) -> None:
        require(owner, name)
        raw = inspect.getattr_static(owner, name)
        on_class = isinstance(raw, classmethod)
        original = raw.__func__ if on_class else getattr(owner, name)

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, classmethod(wrapped) if on_class else wrapped)

    return install
