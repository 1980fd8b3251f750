"""Runs in OpenVINO's own environment: reads a workload from stdin, and prints its seconds."""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import openvino
import openvino_genai as genai

BLOCK = 32
"""Its block size on a CPU. The protected ends must be whole blocks."""


def main() -> None:
    job = json.load(sys.stdin)
    folder = Path(sys.prefix, job["model"].replace("/", "--"))
    if not (folder / "openvino_model.xml").exists():
        export = [Path(sys.prefix, "bin/optimum-cli"), "export", "openvino", "-m", job["model"]]
        subprocess.run([*export, "--weight-format", "fp32", folder], stdout=sys.stderr, check=True)
    scheduler = genai.SchedulerConfig()
    scheduler.num_kv_blocks, scheduler.max_num_batched_tokens = job["pool"] // BLOCK, 2048
    scheduler.use_cache_eviction = True
    scheduler.cache_eviction_config = genai.CacheEvictionConfig(
        BLOCK, BLOCK, job["capacity"], genai.AggregationMode.NORM_SUM
    )
    properties = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
    properties["INFERENCE_NUM_THREADS"] = job["threads"]
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)

    def seconds(batch: list[list[int]], output: int) -> float:
        config = genai.GenerationConfig(max_new_tokens=output, ignore_eos=True)
        inputs = [openvino.Tensor(np.array([tokens], np.int64)) for tokens in batch]
        began = time.perf_counter()
        results = pipeline.generate(inputs, [config] * len(batch))
        assert all(len(result.m_generation_ids[0]) == output for result in results), "cut short"
        return time.perf_counter() - began

    seconds([job["prompts"][0][:64]], 20)
    print(seconds(job["prompts"], job["output"]))


if __name__ == "__main__":
    main()
