"""Reads users' JSONL, JSON and CSV files into rows that know where they came from."""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvevict_loadtest.errors import UserError

MAX_BYTES = 1 << 30
_SPACE = re.compile(r"\s*")


@dataclass
class Row:
    where: str
    fields: dict[str, Any]
    """Names are in lower case."""

    def get(self, *names: str) -> Any:
        """The first of these fields that is filled in."""
        values = (self.fields.get(name) for name in names)
        return next((v for v in values if v not in (None, []) and str(v).strip()), None)

    def text(self, *names: str, required: bool = True) -> str:
        if (value := self.get(*names)) is None and required:
            raise self.error(f"needs a field {' or '.join(names)}, but has {self.filled()}")
        if isinstance(value, list | dict):
            raise self.error(f"{names[0]} must be text, not a {type(value).__name__}")
        return "" if value is None else str(value)

    def texts(self, *names: str) -> list[str]:
        """A text or a list of them, which a CSV cell holds as JSON."""
        value = self.nested(*names)
        values = value if isinstance(value, list) else [value]
        if any(isinstance(each, list | dict) for each in values):
            raise self.error(f"{names[0]} must be text or a list of texts")
        return [str(each) for each in values if each is not None and str(each).strip()]

    def nested(self, *names: str) -> Any:
        value = self.get(*names)
        try:
            return (
                json.loads(value) if isinstance(value, str) and value.lstrip()[0] == "[" else value
            )
        except (ValueError, RecursionError):
            return value

    def filled(self) -> str:
        return ", ".join(repr(name[:40]) for name in self.fields if self.get(name)) or "none"

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.where}: {problem}")


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            too_large = path.stat().st_size > MAX_BYTES
            raw = b"" if too_large else file.read(MAX_BYTES)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None
    if too_large:
        raise UserError(f"{path}: larger than {MAX_BYTES >> 30} GiB. Take a sample of it")
    return decode(str(path), raw)


def decode(name: str, raw: bytes) -> str:
    if raw.startswith((b"PK\x03\x04", b"\x1f\x8b", b"PAR1", b"\xd0\xcf\x11\xe0")):
        raise UserError(f"{name}: a workbook, archive or Parquet file. Save it as CSV or JSONL")
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(f"{name}, line {line}: not UTF-8. Save the file as UTF-8") from None
    if "\0" in text:
        raise UserError(f"{name}: holds zero bytes, as UTF-16 does. Save the file as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse(name: str, text: str, columns: Sequence[str]) -> list[Row]:
    """`columns` are the names that mark a CSV file's header line."""
    is_json = name.lower().endswith((".json", ".jsonl", ".ndjson")) or text.lstrip()[:1] in "[{"
    rows = list(_json_rows(name, text) if is_json else _csv_rows(name, text, columns))
    if not rows:
        raise UserError(f"{name}: holds no items")
    return rows


def read_rows(path: Path, columns: Sequence[str]) -> list[Row]:
    return parse(str(path), read_text(path), columns)


def _row(where: str, pairs: Any) -> Row:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if (key := name.strip().lower()) and fields.setdefault(key, value) != value:
            raise UserError(f"{where}: the field {key[:40]!r} is given twice")
    return Row(where, fields)


def _json_rows(name: str, text: str) -> Iterator[Row]:
    """Any run of JSON values: objects, lists of them, or such a list under `data` or `items`."""
    decoder, end, line = json.JSONDecoder(), 0, 1
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", end, start)
        try:
            value, end = decoder.raw_decode(text, start)
            json.dumps(value, ensure_ascii=False).encode()
        except json.JSONDecodeError as error:
            at = f"line {error.lineno}, column {error.colno}"
            began = f", in the item that begins on line {line}" if error.lineno != line else ""
            raise UserError(f"{name}, {at}: not valid JSON ({error.msg}){began}") from None
        except UnicodeEncodeError:
            raise UserError(f"{name}, line {line}: holds half of a \\u surrogate pair") from None
        except (RecursionError, ValueError):
            raise UserError(
                f"{name}, line {line}: nested too deeply, or too long a number"
            ) from None
        if isinstance(value, dict):
            lists = (v for k, v in value.items() if k.lower() in ("data", "items") and v)
            value = next(
                (v for v in lists if isinstance(v, list) and isinstance(v[0], dict)), value
            )
        for number, each in enumerate(value if isinstance(value, list) else [value], 1):
            where = f"{name}, item {number}" if isinstance(value, list) else f"{name}, line {line}"
            if not isinstance(each, dict | str):
                raise UserError(f"{where}: must be an object, not {json.dumps(each)[:40]}")
            yield _row(where, each.items() if isinstance(each, dict) else [("prompt", each)])
        line += text.count("\n", start, end)


def _header(name: str, text: str, columns: Sequence[str]) -> tuple[int, str]:
    """The header's line, which may follow a title, and the delimiter that it uses."""
    for number, line in enumerate(text.split("\n", 20)[:20]):
        splits = {
            mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True), [])
            for mark in ",;\t|"
        }
        known = [
            m for m, cells in splits.items() if {c.strip().lower() for c in cells} & {*columns}
        ]
        if known:
            return number, max(known, key=lambda mark: len(splits[mark]))
    raise UserError(f"{name}, line 1: found no header with a column {' or '.join(columns)}")


def _csv_rows(name: str, text: str, columns: Sequence[str]) -> Iterator[Row]:
    csv.field_size_limit(MAX_BYTES)
    skipped, delimiter = _header(name, text, columns)
    lines = io.StringIO(text.split("\n", skipped)[-1])
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    where = f"{name}, line {skipped + 1}"
    try:
        header = next(reader)
        while True:
            where = f"{name}, line {skipped + reader.line_num + 1}"
            if (cells := next(reader, None)) is None:
                return
            if any(cell.strip() for cell in cells[len(header) :]):
                problem = f"{len(cells)} cells under {len(header)} columns"
                raise UserError(f"{where}: {problem}. Put quotes around text with {delimiter!r}")
            if any(cell.strip() for cell in cells) and cells != header:
                yield _row(where, zip(header, map(str.strip, cells), strict=False))
    except csv.Error as error:
        raise UserError(f"{where}: a quote is not closed, or not doubled ({error})") from None
