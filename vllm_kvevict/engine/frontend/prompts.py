"""Finds protected text and messages in a prompt that vLLM has rendered."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from vllm.inputs import split_enc_dec_input
from vllm.renderers import BaseRenderer
from vllm.renderers.hf import HfRenderer, safe_apply_chat_template

from vllm_kvevict.engine.config import is_on
from vllm_kvevict.engine.hooks import around
from vllm_kvevict.errors import bad_value
from vllm_kvevict.planning import locate as find
from vllm_kvevict.planning.protection import Span
from vllm_kvevict.planning.settings import Settings

CHAT = "kvevict_chat"


@dataclass
class Chat:
    """Rides on a rendered prompt, so that its messages can be rendered again."""

    messages: list[Any]
    params: Any
    found: dict[tuple[str, ...], list[Span]] = field(default_factory=dict)


@dataclass
class Source:
    token_ids: list[int] | None
    embeds: Any
    has_media: bool
    chat: Chat | None
    streamed: bool = False


def of_input(rendered: dict[str, Any]) -> Source:
    _, prompt = split_enc_dec_input(rendered)
    token_ids, embeds = prompt.get("prompt_token_ids"), prompt.get("prompt_embeds")
    return Source(token_ids, embeds, bool(prompt.get("mm_placeholders")), rendered.get(CHAT))


def of_request(request: Any, prompt: Any) -> Source:
    chat = prompt.get(CHAT) if isinstance(prompt, dict) else None
    media = bool(request.mm_features)
    return Source(request.prompt_token_ids, request.prompt_embeds, media, chat, request.resumable)


def install() -> None:
    def remember(renderer: BaseRenderer, params: Any, result: Any) -> Any:
        if is_on(renderer.config):
            for messages, prompt in zip(*result, strict=True):
                prompt[CHAT] = Chat(messages, params)
        return result

    @around(BaseRenderer, "render_chat")
    def _(
        render: Callable[..., Any],
        self: Any,
        conversations: Any,
        chat_params: Any,
        *a: Any,
        **k: Any,
    ) -> Any:
        return remember(self, chat_params, render(self, conversations, chat_params, *a, **k))

    @around(BaseRenderer, "render_chat_async")
    async def _(
        render: Callable[..., Any],
        self: Any,
        conversations: Any,
        chat_params: Any,
        *a: Any,
        **k: Any,
    ) -> Any:
        return remember(self, chat_params, await render(self, conversations, chat_params, *a, **k))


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

    def render(messages: list[Any]) -> str:
        options = chat.params.get_apply_chat_template_kwargs() | {"tokenize": False}
        return safe_apply_chat_template(renderer.model_config, tokenizer, messages, **options)

    if roles not in chat.found:
        stops = renderer.model_config.try_get_generation_config().get("eos_token_id") or []
        stops = stops if isinstance(stops, list) else [stops]
        ids = source.token_ids or []
        chat.found[roles] = find.role_spans(tokenizer, ids, chat.messages, render, roles, stops)
    yield from chat.found[roles]
