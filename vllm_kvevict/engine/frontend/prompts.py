"""Finds protected text and messages in a prompt that vLLM has rendered."""

from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, cast

from torch import Tensor
from vllm.inputs import EngineInput, split_enc_dec_input
from vllm.renderers import BaseRenderer, ChatParams
from vllm.renderers.chat_utils.types import ConversationMessage
from vllm.renderers.hf import HfRenderer, safe_apply_chat_template
from vllm.v1.engine import EngineCoreRequest

from vllm_kvevict.engine.config import is_on
from vllm_kvevict.errors import bad_value
from vllm_kvevict.planning import locate as find
from vllm_kvevict.planning.protection import Span
from vllm_kvevict.planning.settings import Settings

CHAT = "kvevict_chat"

Json = dict[str, Any]
Rendered = tuple[list[list[Json]], list[Json]]
"""Each conversation's messages, and its prompt."""


@dataclass
class Chat:
    """Rides on a rendered prompt, so that its messages can be rendered again."""

    messages: list[Json]
    params: ChatParams
    found: dict[tuple[str, ...], list[Span]] = field(default_factory=dict)


@dataclass
class Source:
    token_ids: list[int] | None
    embeds: Tensor | None
    has_media: bool
    chat: Chat | None
    streamed: bool = False


def of_input(rendered: Json) -> Source:
    prompt = cast(Json, split_enc_dec_input(cast(EngineInput, rendered))[1])
    token_ids, embeds = prompt.get("prompt_token_ids"), prompt.get("prompt_embeds")
    return Source(token_ids, embeds, bool(prompt.get("mm_placeholders")), rendered.get(CHAT))


def of_request(request: EngineCoreRequest, prompt: object) -> Source:
    chat = prompt.get(CHAT) if isinstance(prompt, dict) else None
    media = bool(request.mm_features)
    return Source(request.prompt_token_ids, request.prompt_embeds, media, chat, request.resumable)


def remember_chat(
    render: Callable[..., Rendered],
    self: BaseRenderer,
    conversations: object,
    chat_params: ChatParams,
    *args: object,
    **kwargs: object,
) -> Rendered:
    return _remember(self, chat_params, render(self, conversations, chat_params, *args, **kwargs))


async def remember_chat_async(
    render: Callable[..., Awaitable[Rendered]],
    self: BaseRenderer,
    conversations: object,
    chat_params: ChatParams,
    *args: object,
    **kwargs: object,
) -> Rendered:
    rendered = await render(self, conversations, chat_params, *args, **kwargs)
    return _remember(self, chat_params, rendered)


def _remember(renderer: BaseRenderer, params: ChatParams, rendered: Rendered) -> Rendered:
    if is_on(renderer.config):
        for messages, prompt in zip(*rendered, strict=True):
            prompt[CHAT] = Chat(messages, params)
    return rendered


def locate(
    renderer: BaseRenderer, source: Source, settings: Settings, asked: Settings
) -> Iterator[Span]:
    """The tokens that `settings` protects by text or role. `asked` is the request's own part."""
    tokenizer = renderer.tokenizer
    if texts := settings.protect_text:
        if not getattr(tokenizer, "is_fast", False) or source.embeds is not None:
            problem = "needs a prompt of tokens and a Hugging Face tokenizer. Use kv_protect_spans"
            raise bad_value("kv_protect_text", list(texts), problem)
        yield from find.text_spans(tokenizer, source.token_ids or [], texts)
    if not (roles := settings.protect_roles):
        return
    if (chat := source.chat) is None:
        if asked.protect_roles:  # a server's default does not apply to plain completions
            raise bad_value("kv_protect_roles", list(roles), "works only on chat-style routes")
        return
    if not isinstance(renderer, HfRenderer) or source.embeds is not None:
        problem = "needs a Jinja chat template and a prompt of tokens. Use kv_protect_text"
        raise bad_value("kv_protect_roles", list(roles), problem)

    def render(messages: list[Json]) -> str:
        options = chat.params.get_apply_chat_template_kwargs()
        options.pop("tokenize", None)
        conversation = cast(list[ConversationMessage], messages)
        return safe_apply_chat_template(
            renderer.model_config, tokenizer, conversation, tokenize=False, **options
        )

    if roles not in chat.found:
        stops = renderer.model_config.try_get_generation_config().get("eos_token_id") or []
        stops = stops if isinstance(stops, list) else [stops]
        ids = source.token_ids or []
        chat.found[roles] = find.role_spans(tokenizer, ids, chat.messages, render, roles, stops)
    yield from chat.found[roles]
