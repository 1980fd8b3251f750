"""Scores from 0 to 1 for an output against its accepted answers."""

import difflib
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence

_UNSPACED = "\u3040-\u30ff\u3400-\u9fff\u0e00-\u0e7f"  # Japanese, Chinese and Thai
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")
_PIECE = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+|\S")


def _words(text: str) -> list[str]:
    """Without case or punctuation. In scripts that have no spaces, each character is a word."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    kept = (" " if unicodedata.category(char)[0] == "P" else char for char in folded)
    return _WORD.findall("".join(kept))


def _overlap(output: list[str], answer: list[str]) -> float:
    if not output and not answer:
        return 1.0
    return 2 * (Counter(output) & Counter(answer)).total() / (len(output) + len(answer))


def f1(answers: Sequence[str], output: str) -> float:
    return max(_overlap(_words(output), _words(answer)) for answer in answers)


def exact(answers: Sequence[str], output: str) -> float:
    return float(_words(output) in map(_words, answers))


def contains(answers: Sequence[str], output: str) -> float:
    """As whole words, so that 42 is not found in 142."""
    said = f" {' '.join(_words(output))} "
    return float(any(f" {' '.join(_words(answer)) or answer} " in said for answer in answers))


def paper_f1(answers: Sequence[str], output: str) -> float:
    """The F1 of arXiv 2605.18053. Unlike LongBench's, it keeps articles."""
    bare = str.maketrans("", "", string.punctuation)
    said, *wanted = (text.lower().translate(bare).split() for text in (output, *answers))
    return max(_overlap(said, answer) for answer in wanted)


def share_found(answers: Sequence[str], output: str) -> float:
    """RULER's score."""
    return sum(answer.lower() in output.lower() for answer in answers) / len(answers)


def any_found(answers: Sequence[str], output: str) -> float:
    """RULER's score for its question-answering tasks."""
    return float(share_found(answers, output) > 0)


def agreement(full: str, output: str) -> float:
    """The share of two answers' words and signs that match, in order."""
    if full == output:
        return 1.0
    return difflib.SequenceMatcher(
        None, _PIECE.findall(full), _PIECE.findall(output), False
    ).ratio()


METRICS = {"f1": f1, "exact": exact, "contains": contains}
