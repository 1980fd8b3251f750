"""Find the smallest capacity that keeps a share of the full cache's score on your own prompts.

Half of the items choose a policy and capacity, and the other half confirm it.
"""

import argparse
import itertools
import math
import random
import shlex
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict

from kvevict_loadtest import evaluate, options, results, summary
from kvevict_loadtest.arms import FULL, Arm, sweep
from kvevict_loadtest.client import Json
from kvevict_loadtest.errors import UserError
from kvevict_loadtest.items import Item
from kvevict_loadtest.store import read_records
from kvevict_loadtest.suites import custom

Measure = Callable[[Sequence[Arm], Sequence[Item]], dict[Arm, Json]]


def items_needed(target: float) -> int:
    """With fewer, there is a 5% chance of missing a kind of item that eviction always ruins."""
    return math.ceil(math.log(0.05) / math.log(target))


def search(measure: Measure, arms: Sequence[Arm], items: Sequence[Item], target: float) -> Json:
    shuffled = random.Random(0).sample(list(items), len(items))
    choosing, confirming = shuffled[: len(items) // 2], shuffled[len(items) // 2 :]
    if not measure([FULL], choosing)[FULL]["score"]:
        return {"outcome": "no baseline"}
    by_capacity = sorted((arm for arm in arms if arm != FULL), key=lambda arm: arm.capacity or 0)
    for _, group in itertools.groupby(by_capacity, lambda arm: arm.capacity):
        rows = measure(list(group), choosing)
        # Of equal scores the first stays, and policies are listed cheapest first.
        best = max(rows, key=lambda arm: -1 if rows[arm]["failed"] else rows[arm]["share"] or 0)
        if rows[best]["failed"] or (rows[best]["share"] or 0) < target:
            continue
        row = measure([FULL, best], confirming)[best]
        if not row["failed"] and (row["share"] or 0) >= target:
            low = (row["share_interval"] or [0])[0]
            sure = low >= target and row["items"] >= items_needed(target)
            outcome = "confirmed" if sure else "too few items"
            return {"outcome": outcome, **asdict(best), "held_out": row}
    return {"outcome": "none"}


def _advice(found: Json, args: argparse.Namespace, model: str, full: Json) -> list[str]:
    if found["outcome"] == "no baseline":
        return ["The full cache scores 0 here, so nothing can be tuned. Try --metric agreement."]
    target = f"{100 * args.target:g}%"
    if found["outcome"] == "none":
        return [f"No setting kept {target} of the score without failures. Try larger --capacities."]
    arm, row = Arm.of(found), found["held_out"]
    interval = " ({:.0%} to {:.0%})".format(*row["share_interval"]) if row["share_interval"] else ""
    kept = f"{arm} kept {row['share']:.0%}{interval} of the score"
    lines = [f"On {row['items']} items not used to choose it, {kept}."]
    if found["outcome"] != "confirmed":
        wanted = 2 * max(items_needed(args.target), 2 * row["items"])
        lines.append(
            f"The data is too small to tell whether that meets {target}. Try {wanted} items."
        )
    if row["kept_tokens"] > 0.9 * full["kept_tokens"]:
        lines.append("These prompts barely exceed that capacity, so it saves little on them.")
    flags = []
    for name, value in arm.fields(args.fields).items():
        text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
        flags += [f"--{name.replace('_', '-')}", text]
    if arm.policy in ("adakv", "pyramidkv"):
        flags.append("--kv-uneven")
    found["command"] = shlex.join(["kvevict", "serve", model, *flags])
    return [*lines, found["command"]]


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="kvevict tune", description=__doc__)
    custom.add_arguments(parser)
    parser.add_argument("--target", type=options.target, default=0.95, help="default: %(default)s")
    options.add_sweep(parser, "streaming,snapkv,restkv", "64,128,256,512,1k,2k,4k,8k")
    options.add_running(parser)
    options.add_server(parser, "tune")
    args = parser.parse_args(argv)
    args.share_prefill = True  # speed plays no part in the choice
    with options.plain_errors():
        suite = custom.load(args)
        if len(suite.items) < 2:
            raise UserError(
                f"the data is too small to tell: use {2 * items_needed(args.target)} items or more"
            )
        server = options.connect(args)
        arms = sweep(server, args.policies, args.capacities, args.protections, args.fields)
        with evaluate.running(server, suite, arms, args) as runner:

            def measure(some: Sequence[Arm], items: Sequence[Item]) -> dict[Arm, Json]:
                runner.run(some, items)
                ids = {item.id for item in items}
                records, full = summary.scored(
                    r for r in read_records(args.out) if r["item"] in ids
                )
                own = {arm: [r for r in records if Arm.of(r) == arm] for arm in some}
                return {arm: summary.compare(own[arm], full, by_task=False) for arm in some}

            found = search(measure, arms, suite.items, args.target)
            run = summary.describe(read_records(args.out), runner.store.settings, suite.notes)
            run["notes"] += _advice(found, args, server.about["model"], run["rows"][0])
            run = runner.store.write_summary(**run, tuned=found | {"target": args.target})
        results.show(server, args, run)
    if "command" not in found:
        sys.exit(1)
