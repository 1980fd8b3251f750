"""The user's own prompts or chats, with or without answers."""

import argparse
import functools
from pathlib import Path

from kvevict_loadtest import files, options, scoring
from kvevict_loadtest.client import Json, Server
from kvevict_loadtest.items import Item, Suite

QUESTIONS = ("instruction", "prompt", "text", "input", "question", "query")
CONTEXTS = ("context", "document", "passage")
ANSWERS = ("answers", "answer", "expected", "reference", "target", "output", "completion")
OTHERS = ("messages", "tools", "system", "task")
AGREEMENT = "agreement"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data", type=Path, required=True, metavar="PATH", help="JSONL, JSON or CSV"
    )
    parser.add_argument(
        "--metric",
        type=str.lower,
        choices=[*scoring.METRICS, AGREEMENT],
        help="default: f1 if the file has answers, else agreement with the full cache",
    )
    parser.add_argument("--max-tokens", type=options.count, default=128, metavar="N")


def _chat(row: files.Row) -> list[Json]:
    messages = row.nested("messages")
    if not isinstance(messages, list) or not all(isinstance(m, dict) for m in messages):
        raise row.error('messages must be a JSON list of {"role": ..., "content": ...}')
    messages = [{name.lower(): value for name, value in m.items()} for m in messages]
    if not all(isinstance(m.get("role"), str) for m in messages):
        raise row.error("each message needs a role")
    return [m | {"role": m["role"].strip().lower()} for m in messages]


def _request(row: files.Row, chat: bool) -> tuple[Json, list[str]]:
    answers = row.texts(*ANSWERS)
    if row.get("messages") is not None:
        messages = _chat(row)
        if len(messages) > 1 and messages[-1]["role"] == "assistant":  # a logged chat's answer
            said = messages.pop().get("content")
            answers = answers or ([said] if isinstance(said, str) and said.strip() else [])
        tools = {"tools": row.nested("tools")} if row.get("tools") else {}
        return {"messages": messages} | tools, answers
    row.text(*QUESTIONS, "messages", *CONTEXTS)
    parts = (row.text(name, required=False) for name in (*CONTEXTS, *QUESTIONS))
    text, system = "\n\n".join(filter(None, parts)), row.text("system", required=False)
    if not chat:
        return {"prompt": f"{system}\n\n{text}" if system else text}, answers
    turns = {"system": system, "user": text}
    return {"messages": [{"role": r, "content": c} for r, c in turns.items() if c]}, answers


def load(args: argparse.Namespace, server: Server | None = None) -> Suite:
    rows = files.read_rows(args.data, (*QUESTIONS, "messages", *CONTEXTS))[: args.limit]
    requests = [_request(row, args.chat) for row in rows]
    metric = args.metric or ("f1" if any(answers for _, answers in requests) else AGREEMENT)
    items = []
    for number, (row, (body, answers)) in enumerate(zip(rows, requests, strict=True), 1):
        score = None
        if metric != AGREEMENT:
            if not answers:
                raise row.error(f"has no answer for {metric}. Add one, or use --metric {AGREEMENT}")
            score = functools.partial(scoring.METRICS[metric], answers)
        task = row.text("task", required=False).strip() or "custom"
        items.append(
            Item(str(number), task, body | {"max_tokens": args.max_tokens}, answers, score)
        )
    note = f"{len(items)} items, scored by {metric}."
    if unused := {n for r in rows for n in r.fields} - {*QUESTIONS, *CONTEXTS, *ANSWERS, *OTHERS}:
        note += (
            f" Fields that were not used: {', '.join(sorted(name[:40] for name in unused)[:10])}."
        )
    return Suite("custom", items, {"metric": metric, "max_tokens": args.max_tokens}, [note])
