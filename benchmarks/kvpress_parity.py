"""Compares the positions that our engine keeps with those that NVIDIA's kvpress keeps.

The argument is the Python of an environment that has kvpress.
"""

import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

MODEL, LENGTH, CAPACITY = "HuggingFaceTB/SmolLM2-135M-Instruct", 512, 128
SAME = [(name, 1) for name in ("snapkv", "adakv", "pyramidkv", "streaming", "tova", "keydiff")]
DIFFERENT = [("snapkv", 5)]
"""kvpress pools by the mean, and the paper by the maximum."""
REQUIRED = 0.999
"""Rounding may swap two entries that score alike."""


def main() -> None:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM, SamplingParams

    llm = LLM(MODEL, dtype="float32", additional_config={"kvevict": {"uneven": True}})
    tokens = llm.get_tokenizer().encode(inspect.getdoc(json))[:LENGTH]
    job = {"model": MODEL, "tokens": tokens, "capacity": CAPACITY, "cases": SAME + DIFFERENT}
    peer = [sys.argv[1], str(Path(__file__).parent / "peers/kvpress_positions.py")]
    printed = subprocess.check_output(peer, input=json.dumps(job), text=True)
    evictor, passed = llm.llm_engine.model_executor.driver_worker.worker.evictor, True

    print("| Policy | Pool | Same positions | Same counts |\n|---|---|---|---|")
    for (policy, pool), theirs in zip(SAME + DIFFERENT, json.loads(printed), strict=True):
        fields = {"kv_policy": policy, "kv_capacity": CAPACITY, "kv_pool": pool, "kv_protect": 0}
        params = SamplingParams(max_tokens=1, extra_args=fields)
        llm.generate({"prompt_token_ids": tokens}, params, use_tqdm=False)
        ours = list(evictor.held.values())[-1].positions.flatten(0, 1).tolist()
        heads = [(set(a) - {-1}, set(b)) for a, b in zip(ours, sum(theirs, []), strict=True)]  # noqa: RUF017
        # Where the counts differ, the smaller set should lie within the larger.
        shared = sum(len(a & b) for a, b in heads) / sum(min(len(a), len(b)) for a, b in heads)
        counts = all(len(a) == len(b) for a, b in heads)
        print(f"| {policy} | {pool} | {shared:.2%} | {'yes' if counts else 'no'} |")
        if (policy, pool) in SAME:
            passed &= shared >= REQUIRED and (counts or policy == "pyramidkv")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
