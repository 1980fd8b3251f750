"""Wrapping vLLM's methods where it offers no extension point. `patches` lists where."""

import functools
import inspect
from collections.abc import Callable

from vllm_kvevict.version import SUPPORTED


def require(owner: object, *names: str) -> None:
    """Stop at start-up if something private that we rely on has moved."""
    for name in names:
        if not hasattr(owner, name):
            label = getattr(owner, "__name__", type(owner).__name__)
            raise RuntimeError(f"vllm-kvevict needs {label}.{name}, as in vLLM {SUPPORTED}.")


def around(owner: object, name: str) -> Callable[[Callable[..., object]], None]:
    """Replace `owner.name` with the decorated function, which gets the original first."""

    def install(wrapper: Callable[..., object]) -> None:
        require(owner, name)
        raw = inspect.getattr_static(owner, name)
        on_class = isinstance(raw, classmethod)
        original = raw.__func__ if on_class else getattr(owner, name)

        @functools.wraps(original)
        def wrapped(*args: object, **kwargs: object) -> object:
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, classmethod(wrapped) if on_class else wrapped)

    return install
