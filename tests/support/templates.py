"""Made-up chat templates, each with one habit that real ones have."""

TURN = "<|im_start|>{role}\n{text}<|im_end|>\n"
CALLS = "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}"
TOOLS = "{% for t in tools or [] %}{{ t | tojson }}\n{% endfor %}"
CONTENT = "{{ (m.content or '') | trim }}"


def _turn(text, role="{{ m.role }}"):
    return TURN.format(role=role, text=text)


def _chat(message, before=""):
    return before + "{% for m in messages %}" + message + "{% endfor %}<|im_start|>assistant\n"


_TOOL_TURN = "{% if tools %}" + _turn(TOOLS, "system") + "{% endif %}"
TEMPLATES = {
    "plain": _chat(_turn(CONTENT + CALLS), _TOOL_TURN),
    "text after the call, in a turn of its own": _chat(
        "{% if m.tool_calls %}" + _turn(CALLS) + "{% endif %}" + _turn(CONTENT), _TOOL_TURN
    ),
    "text before the call, in a turn of its own": _chat(
        _turn(CONTENT) + "{% if m.tool_calls %}" + _turn(CALLS) + "{% endif %}", _TOOL_TURN
    ),
    "tools in the first user turn": _chat(
        _turn(
            "{% if m.role == 'user' and loop.index < 3 %}Use:\n"
            + TOOLS
            + "{% endif %}"
            + CONTENT
            + CALLS
        )
    ),
    "tools in the system turn": _chat(
        _turn(CONTENT + CALLS + "{% if loop.first %}\n" + TOOLS + "{% endif %}")
    ),
    "drops thinking before the last real question": _chat(
        _turn(
            "{{ ((m.content or '').split('</think>')[-1] if loop.index0 < ns.last "
            "else m.content or '') | trim }}" + CALLS
        ),
        "{% set ns = namespace(last=0) %}{% for m in messages %}"
        "{% if m.role == 'user' and not (m.content.startswith('<tool_response>') "
        "and m.content.endswith('</tool_response>')) %}{% set ns.last = loop.index0 %}{% endif %}"
        "{% endfor %}" + _TOOL_TURN,
    ),
    "prints the time": _chat(_turn("[{{ strftime_now('%S.%f') }}] " + CONTENT + CALLS), _TOOL_TURN),
    "writes tool results as JSON": _chat(
        _turn(
            "{% if m.role == 'tool' %}{{ m.content | tojson }}{% else %}"
            + CONTENT
            + "{% endif %}"
            + CALLS
        ),
        _TOOL_TURN,
    ),
}

RULES = "You are Skipper. Pier 3 closes at dusk."
_OWN_TURN = _turn(RULES, "system")
_BRACKETED = "{% for m in messages %}[INST]{{ m.content }}[/INST]{% endfor %}"
WITH_OWN_RULES = {
    "in a turn": _chat(_turn(CONTENT), _OWN_TURN),
    "with no end-of-turn token, as Devstral": f"[SYSTEM_PROMPT]{RULES}[/SYSTEM_PROMPT]{_BRACKETED}",
    "after the tools, as Kimi K2": _chat(_turn(CONTENT), _TOOL_TURN + _OWN_TURN),
    "in the first user turn": _chat(_turn("{% if loop.first %}" + RULES + "{% endif %}" + CONTENT)),
    "before the last question": _chat(
        "{% if loop.last %}" + _OWN_TURN + "{% endif %}" + _turn(CONTENT)
    ),
    "after the last question": _chat(
        _turn(CONTENT) + "{% if loop.last %}" + _OWN_TURN + "{% endif %}"
    ),
}
"""Each adds a system prompt that no message holds."""
