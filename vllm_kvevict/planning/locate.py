"""From text and chat roles to token positions. Works on any fast Hugging Face tokenizer."""

import bisect
import re
import secrets
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tokenizers.decoders import DecodeStream

from vllm_kvevict.errors import bad_value
from vllm_kvevict.planning.protection import Span

MAX_OCCURRENCES = 10_000

Message = dict[str, Any]


@dataclass
class _Tokenized:
    """A text, and the characters that each of its tokens covers.

    Tokens that hold parts of one multi-byte character all cover it.
    """

    text: str
    ids: list[int]
    starts: list[int]
    ends: list[int]

    def tokens(self, start: int, end: int) -> Span:
        """The tokens that overlap these characters."""
        return bisect.bisect_right(self.ends, start), bisect.bisect_left(self.starts, end)


def _encode(tokenizer: Any, text: str) -> _Tokenized:
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    ends = [end for _, end in encoded["offset_mapping"]]
    # Some tokenizers leave a token's leading space out of its offsets.
    starts = map(min, (start for start, _ in encoded["offset_mapping"]), [0, *ends])
    return _Tokenized(text, encoded["input_ids"], list(starts), ends)


def _decode(tokenizer: Any, ids: Sequence[int]) -> _Tokenized:
    backend = tokenizer.backend_tokenizer
    encoded = _encode(tokenizer, backend.decode(ids, skip_special_tokens=False))
    if encoded.ids == list(ids):
        return encoded
    # Not the tokenizer's own split. Tokens that only decode together share their characters.
    stream, pieces, starts, ends = DecodeStream(skip_special_tokens=False), [], [], [0]
    for count, token in enumerate(ids, 1):
        starts.append(ends[-1])
        if piece := stream.step(backend, token):
            pieces.append(piece)
            ends += [ends[-1] + len(piece)] * (count + 1 - len(ends))
    return _Tokenized("".join(pieces), list(ids), starts, ends[1:])


def text_spans(tokenizer: Any, ids: Sequence[int], texts: Iterable[str]) -> list[Span]:
    """Every token that overlaps an occurrence of one of the texts."""
    prompt, spans = _decode(tokenizer, ids), []
    for text in texts:
        # The tokenizer may have normalized the prompt.
        needle = text if text in prompt.text else unicodedata.normalize("NFC", text)
        if (start := prompt.text.find(needle)) < 0:
            raise bad_value("kv_protect_text", text, "does not occur in the prompt")
        while start >= 0:
            spans.append(prompt.tokens(start, start + len(needle)))
            if len(spans) > MAX_OCCURRENCES:
                raise bad_value("kv_protect_text", text, f"at most {MAX_OCCURRENCES} occurrences")
            start = prompt.text.find(needle, start + 1)
    return spans


def _marked(message: Message, mark: str) -> Message:
    """A copy with `mark` after the last thing that it says, inside any trailing space."""

    def append(text: str) -> str:
        kept = text.rstrip()
        return kept + mark + text[len(kept) :]

    content = message.get("content")
    if calls := list(message.get("tool_calls") or ()):
        function = calls[-1]["function"]
        last = calls[-1] | {"function": function | {"name": function["name"] + mark}}
        return message | {"tool_calls": [*calls[:-1], last]}
    if isinstance(content, str) and content.strip():
        return message | {"content": append(content)}
    for i, part in reversed(list(enumerate(content if isinstance(content, list) else []))):
        if (part.get("text") or "").strip():
            parts = list(content or ())
            parts[i] = part | {"text": append(part["text"])}
            return message | {"content": parts}
    return message  # it says nothing, and its template text goes with the next message


def _message_ends(
    messages: Sequence[Message], render: Callable[[list[Message]], str]
) -> tuple[str, list[tuple[int, str]]]:
    """The rendered chat, and where in it each message's last words end, with its role."""
    tag = f"Z{secrets.token_hex(8)}"
    rendered = render([_marked(message, f"{tag}{i}Z") for i, message in enumerate(messages)])
    pieces = re.split(rf"{tag}(\d+)Z", rendered)
    ends, offset = [], 0
    for text, index in zip(pieces[::2], pieces[1::2], strict=False):
        offset += len(text)
        ends.append((offset, messages[int(index)]["role"]))
    return "".join(pieces[::2]), ends


def role_spans(
    tokenizer: Any,
    ids: Sequence[int],
    messages: Sequence[Message],
    render: Callable[[list[Message]], str],
    roles: Sequence[str],
    stop_ids: Iterable[int] = (),
) -> list[Span]:
    """The tokens of these roles' messages, with the template's text around each.

    The chat is rendered once more with a mark at the end of each message, so it does not matter
    how the template arranges them. A message runs from the end of the previous one through its
    own end-of-turn token.
    """
    text, marks = _message_ends(messages, render)
    chat = _encode(tokenizer, text)
    shift = _alignment(chat.ids, ids)
    if shift is None:
        problem = "the messages cannot be told apart in this prompt. Use kv_protect_text"
        raise bad_value("kv_protect_roles", list(roles), problem)
    stops = {tokenizer.eos_token_id, *stop_ids}
    special = {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}

    def turn_end(start: int, limit: int, kinds: Iterable[set[int]]) -> int | None:
        end = next((i + 1 for k in kinds for i in range(start, limit) if chat.ids[i] in k), None)
        if end is not None and end < limit and text[chat.starts[end] : chat.ends[end]] == "\n":
            end += 1
        return end

    said = [chat.tokens(0, offset)[1] for offset, _ in marks]
    turns = [
        (turn_end(end, limit, (stops, special)) or end, role)
        for (_, role), end, limit in zip(marks, said, [*said[1:], len(chat.ids)], strict=False)
    ]
    # A whole turn before the first message is the template's own system prompt.
    if turns and (preamble := turn_end(1, said[0], [stops])):
        turns.insert(0, (preamble, "system"))
    wanted = {*roles, "developer"} if "system" in roles else set(roles)
    starts = [-shift, *(end for end, _ in turns)]
    return [
        (max(start + shift, 0), min(end + shift, len(ids)))
        for start, (end, role) in zip(starts, turns, strict=False)
        if role in wanted
    ]


def _alignment(rendered: list[int], prompt: Sequence[int]) -> int | None:
    """What to add to a position in `rendered`. vLLM may have added a first token, or truncated."""
    prompt = list(prompt)
    for shift in (0, 1, len(prompt) - len(rendered)):
        ours, theirs = rendered[max(-shift, 0) :], prompt[max(shift, 0) :]
        if theirs and ours[: len(theirs)] == theirs[: len(ours)]:
            return shift
    return None
