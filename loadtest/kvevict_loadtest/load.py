"""Load a running server with each policy and capacity, and with the full cache.

The requests are sent and timed by the code behind `vllm bench serve`.
"""

import argparse
import asyncio
import contextlib
import io
import math
import os
import uuid
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, replace

import msgspec
import numpy as np

from kvevict_loadtest import baseline, files, options, results, scenario, scoring
from kvevict_loadtest.arms import FULL, Arm, request_fields, sweep
from kvevict_loadtest.client import Json, RequestFailed, Server
from kvevict_loadtest.errors import UserError
from kvevict_loadtest.names import SCENARIOS
from kvevict_loadtest.store import Store, read_summary
from kvevict_loadtest.watcher import Watcher
from kvevict_loadtest.workload import Prompt, Workload

PERCENTILES = (50, 90, 99)


def _fields(server: Server, arm: Arm, prompt: Prompt, extra: Json) -> Json:
    if not (arm.capacity and prompt.group.evict):
        return request_fields(server, FULL)
    capacity = math.ceil(arm.capacity * prompt.group.capacity_scale)
    return replace(arm, capacity=min(capacity, server.max_capacity or capacity)).fields(extra)


@contextlib.contextmanager
def _without_openai_key() -> Iterator[None]:
    """vLLM's load generator would send it to whichever server is under test."""
    key = os.environ.pop("OPENAI_API_KEY", None)
    try:
        yield
    finally:
        if key is not None:
            os.environ["OPENAI_API_KEY"] = key


def _send(
    server: Server, test: scenario.Scenario, prompts: list[Prompt], bodies: list[Json]
) -> Json:
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    from vllm.benchmarks.datasets import SampleRequest
    from vllm.benchmarks.serve import TaskType, benchmark

    requests = [
        SampleRequest(p.tokens, len(p.tokens), p.group.output_tokens, request_overrides=body)
        for p, body in zip(prompts, bodies, strict=True)
    ]
    np.random.seed(0)  # which the arrival times are drawn from
    run = benchmark(
        task_type=TaskType.GENERATION,
        endpoint_type="openai",
        api_url=f"{server.url}/v1/completions",
        base_url=server.url,
        model_id=server.model,
        model_name=server.model,
        tokenizer=None,
        input_requests=requests,
        logprobs=None,
        request_rate=test.requests_per_second or math.inf,
        burstiness=1.0,
        disable_tqdm=not os.isatty(2),
        num_warmups=0,
        profile=False,
        selected_percentile_metrics=[],
        selected_percentiles=[],
        ignore_eos=not test.checked,
        goodput_config_dict={
            "ttft": 1000 * test.first_token_target,
            "tpot": 1000 * test.per_token_target,
        },
        max_concurrency=None,
        lora_modules=None,
        extra_headers=server.headers,
        extra_body={"temperature": 0},
        ready_check_timeout_sec=0,
    )
    quiet = contextlib.redirect_stdout(io.StringIO())
    with quiet, warnings.catch_warnings(action="ignore"), _without_openai_key():
        return asyncio.run(run)


def _turns(
    server: Server, test: scenario.Scenario, arm: Arm, args: argparse.Namespace
) -> tuple[list[Prompt], list[Json], Json]:
    workload, salt = Workload(server, test, args.chat), uuid.uuid4().hex
    prompts, turns = workload.prompts, list[Json]()
    fields = (_fields(server, arm, prompt, args.fields) for prompt in prompts)
    bodies = [{"vllm_xargs": each, "cache_salt": salt} for each in fields]
    with Watcher(server) as watcher:
        for _ in range(test.turns):
            for prompt, answer in zip(
                prompts, turns[-1]["generated_texts"] if turns else (), strict=False
            ):
                # The answer's text need not give its own number of tokens back.
                length = prompt.group.output_tokens + test.turn_tokens
                said = server.tokenize(answer)[: prompt.group.output_tokens]
                prompt.tokens = prompt.tokens + said + workload.text(length)[len(said) :]
            turns.append(_send(server, test, prompts, bodies))
    if not any(turn["completed"] for turn in turns):  # the load generator drops the server's reason
        body = {"prompt": prompts[0].tokens, "max_tokens": prompts[0].group.output_tokens}
        try:
            server.complete(body | bodies[0])
        except RequestFailed as error:
            turns[0]["errors"] = [str(error)] * len(prompts)
    return prompts, turns, watcher.figures()


def measure(server: Server, test: scenario.Scenario, arm: Arm, args: argparse.Namespace) -> Json:
    prompts, turns, watched = _turns(server, test, arm, args)
    seconds = sum(turn["duration"] for turn in turns)
    names = ("output_lens", "ttfts", "latencies")
    lengths, first, latency = (np.concatenate([turn[name] for turn in turns]) for name in names)
    done, longer = lengths > 0, lengths > 1
    errors = Counter(e.strip().rpartition("\n")[2] for turn in turns for e in turn["errors"] if e)
    row = {
        "task": None,
        "length": None,
        **asdict(arm),
        **watched,
        "score": None,
        "tokens_per_second": None,
    }
    row |= {"items": int(done.sum()), "failed": int((~done).sum()), "seconds": seconds}
    row["error"] = errors.most_common(1)[0][0] if errors else None
    if done.any():
        row["tokens_per_second"] = float(lengths.sum() / seconds)
        row["output_tokens"] = float(lengths[done].mean())
        row["goodput"] = sum(turn["request_goodput"] * turn["duration"] for turn in turns) / seconds
        row["first_token_seconds"] = np.percentile(first[done], PERCENTILES).tolist()
    if longer.any():
        per_token = (latency - first)[longer] / (lengths[longer] - 1)
        row["per_token_seconds"] = np.percentile(per_token, PERCENTILES).tolist()
    if test.checked and done.any():
        answers = zip(prompts, turns[0]["generated_texts"], strict=True)
        correct = sum(scoring.contains([prompt.key or ""], text) for prompt, text in answers)
        row |= {"score": correct / row["items"], "correct_per_second": correct / seconds}
    return row


def run(server: Server, test: scenario.Scenario, args: argparse.Namespace) -> Json:
    policies, capacities = args.policies or test.policies, args.capacities or test.capacities
    arms = sweep(server, policies, capacities, args.protections, args.fields)
    pool = server.about["limits"]["pool_tokens"]
    settings = results.common_settings("loadtest", server, args, arms)
    settings |= {"scenario": msgspec.to_builtins(test), "pool_tokens": pool}
    notes = [f"The pool holds {pool} tokens. Latency percentiles are over requests."]
    notes += baseline.notes([], settings, {})
    if sum(g.requests * (g.prompt_tokens + g.output_tokens) for g in test.group) <= pool:
        notes.append("The whole workload fits it, so eviction gains only from shorter attention.")
    with Store(args.out, settings) as store:
        rows: list[Json] = []
        for number, arm in enumerate(arms, 1):
            print(f"[{number}/{len(arms)}] {arm}", flush=True)
            rows.append(row := measure(server, test, arm, args))
            if row["failed"]:
                notes.append(f"{row['failed']} requests failed with {arm}: {row['error']}")
            elif not rows[0]["failed"]:
                row["speedup"] = row["tokens_per_second"] / rows[0]["tokens_per_second"]
            store.write_summary(notes=notes, rows=rows, percentiles=PERCENTILES)
    return read_summary(args.out)


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="kvevict loadtest", description=__doc__)
    add, known = parser.add_argument, ", ".join(SCENARIOS)
    add("--scenario", required=True, metavar="NAME", help=f"a TOML file, or one of {known}")
    add("--show", action="store_true", help="print the scenario's file, to copy and edit")
    add("--no-chat", dest="chat", action="store_false", help="for a model with no chat template")
    options.add_encoding(parser)
    options.add_sweep(parser, None, None)
    options.add_server(parser, "SCENARIO")
    return parser


def main(argv: list[str]) -> None:
    args = parser().parse_args(argv)
    with options.plain_errors():
        with files.reading_as(args.encoding):
            test = scenario.read(args.scenario)
            if args.show:
                print(files.read_text(scenario.locate(args.scenario)), end="")
                return
        if args.out.name == "SCENARIO":
            args.out = args.out.with_name(scenario.locate(args.scenario).stem)
        server = options.connect(args)
        summary = run(server, test, args)
        results.show(server, args, summary)
        if any(row["failed"] for row in summary["rows"]):
            raise UserError("some requests failed")
