"""The worker's side of `kvevict check`: a masked reference on the operator's own weights.

It notes what each cut kept. A request's tokens are then read again as one plain prompt, with
torch's attention over unpaged keys in place of the backend's, and the evicted keys masked.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.platforms import current_platform

from vllm_kvevict.cut.compaction import Job
from vllm_kvevict.engine.hooks import around
from vllm_kvevict.engine.worker.evictor import Evictor


@dataclass
class Cut:
    at: int
    kept: Tensor
    """`[layers, kv_heads, tokens]`"""
    queries: Tensor | None
    """`[layers, heads, queries, head_size]`: what the policy scored with, unless a probe's."""


class Audit:
    """Names are request ids, without the suffix that vLLM adds after a hyphen."""

    def __init__(self, evictor: Evictor) -> None:
        self.evictor = evictor
        self.cuts: dict[str, list[Cut]] = defaultdict(list)
        self.replayed: list[Cut] | None = None
        self.seen: dict[int, list[tuple[Tensor, ...]]] = defaultdict(list)
        self.num_tokens = 0
        self.steps = Counter[str]()
        """By graph mode, those in which something was evicted."""
        if graphs := getattr(evictor.runner, "cudagraph_manager", None):
            around(graphs, "dispatch")(self._dispatch)
        around(evictor, "begin")(self._begin)
        around(evictor.compactor, "run")(self._note_cuts)
        for index, layer in enumerate(evictor.layers.values()):
            around(layer.impl, "forward")(self._forward_for(index))

    def _dispatch(
        self, dispatch: Callable[..., Any], num_reqs: int, num_tokens: int, *a: Any, **k: Any
    ) -> Any:
        """The requests under test replay their graphs. The reference is Python, and must not."""
        chosen = dispatch(num_reqs, num_tokens, *a, **k)
        if self.replayed is not None:
            return type(chosen)(CUDAGraphMode.NONE, num_tokens, num_reqs)
        self.steps[chosen.cg_mode.name] += any(held.cut for held in self.evictor.held.values())
        return chosen

    def _begin(self, begin: Callable[..., None], output: Any) -> None:
        begin(output)
        self.num_tokens = output.total_num_scheduled_tokens
        for request_id in self.evictor.step.started:  # again, after a preemption
            self.cuts.pop(request_id.partition("-")[0], None)

    def _note_cuts(self, run: Callable[..., None], jobs: Sequence[Job]) -> None:
        run(jobs)
        for task, job in zip(self.evictor.step.tasks, jobs, strict=True):
            if job.cut and job.held.positions is not None:
                queries = None
                if job.query_rows and job.end == job.cut:
                    rows = self.evictor.compactor.upload([job.query_rows])
                    queries = self.evictor.queries.read(slice(None), rows)[0].cpu()
                cut = Cut(job.cut, job.held.positions.cpu(), queries)
                self.cuts[task.request_id.partition("-")[0]].append(cut)

    def _forward_for(self, index: int) -> Callable[..., Any]:
        def forward(attend: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
            result = attend(layer, *args, **kwargs)
            query, key, value, _, metadata, *rest = args
            if self.replayed is not None and metadata is not None:
                count, output = self.num_tokens, rest[0] if rest else kwargs["output"]
                self.seen[index].append(
                    tuple(t[:count].float().clone() for t in (query, key, value))
                )
                output[:count] = self._attend(index, layer.impl.scale)[-count:]
            return result

        return forward

    def _attend(self, index: int, scale: float) -> Tensor:
        q, k, v = (
            torch.cat(parts).transpose(0, 1) for parts in zip(*self.seen[index], strict=True)
        )
        kv_heads, length, _ = k.shape
        visible = torch.ones(kv_heads, length, length, dtype=torch.bool).tril()
        for cut in self.replayed or ():
            for head, kept in enumerate(cut.kept[index]):
                evicted = torch.ones(cut.at, dtype=torch.bool)
                evicted[kept[kept >= 0]] = False
                visible[head, cut.at :, : cut.at] &= ~evicted[:length]
        mask = visible.to(q.device).repeat_interleave(len(q) // kv_heads, 0)
        out = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
        return out.transpose(0, 1)

    def describe(self) -> dict[str, Any]:
        """What this worker has run with."""
        evictor = self.evictor
        backends = {layer.attn_backend.get_name() for layer in evictor.layers.values()}
        return {
            "device": current_platform.get_device_name(),
            "backends": " and ".join(sorted(backends)),
            "kernels": type(evictor.cache).__name__,
            "block_size": evictor.block_size,
            "extensible": bool(evictor.config.cache_config.enable_extensible_kv_cache),
            "graphs": evictor.config.compilation_config.cudagraph_mode.name,
            "steps": dict(+self.steps),
        }

    def replay(self, name: str) -> None:
        """Give the next request, which must run alone, the masks of the named one."""
        self.replayed = self.cuts[name]
        self.seen.clear()

    def verdict(self) -> tuple[int, float]:
        """How many tokens the reference saw, and the recorded queries' largest relative error."""
        cuts, self.replayed = self.replayed or [], None
        lengths, error = [], 0.0
        for index in range(len(self.evictor.layers)):
            if not self.seen[index]:
                return 0, 0.0
            queries = torch.cat([query for query, *_ in self.seen[index]]).cpu().transpose(0, 1)
            lengths.append(queries.shape[1])
            for cut in cuts:
                if cut.queries is not None and cut.at <= lengths[-1]:
                    recorded = cut.queries[index].float()
                    true = queries[:, cut.at - recorded.shape[1] : cut.at]
                    error = max(
                        error, float(((recorded - true).norm() / true.norm()).nan_to_num(1))
                    )
        return min(lengths), error
