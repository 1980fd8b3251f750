"""Named sets of request fields: the built-in one, and the file that holds an operator's."""

import re
import tomllib
from pathlib import Path
from typing import Any

AUTO = "auto"
MAX_PRESETS = 256
MAX_FILE_BYTES = 1 << 20


def auto(uneven: bool) -> dict[str, Any]:
    """docs/fleet.md has the measurements behind these."""
    return {
        "when": "pressure",
        "policy": "readahead" if uneven else "readahead-even",
        "retention": 0.125,
        "min_capacity": 128,
        "protect_roles": ("system",),
    }


def name(value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,63}", value.strip()):
        raise ValueError("must be a name of up to 64 letters, digits, '.', '_' or '-'")
    return value.strip().lower()


def load(path: str) -> dict[str, Any]:
    """A TOML file's tables, unchecked. Raises `ValueError`."""
    try:
        if Path(path).stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"is larger than {MAX_FILE_BYTES} bytes")
        return tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ValueError(f"{path}: cannot be read as TOML in UTF-8: {error}") from None
