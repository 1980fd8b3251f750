"""Counts what each sequence evicted. The plan and the output's length are all that takes."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from vllm.v1.engine.output_processor import OutputProcessor, RequestState

from vllm_kvevict.engine import exchange
from vllm_kvevict.engine.hooks import around
from vllm_kvevict.engine.messages import plan_of


def install() -> None:
    @around(OutputProcessor, "add_request")
    def _(add: Callable[..., None], self: Any, request: Any, *args: Any, **kwargs: Any) -> None:
        add(self, request, *args, **kwargs)
        if plan := plan_of(request.sampling_params):
            state = self.request_states[request.request_id]
            # The choices of one prompt share a tally, and so do the prompts of one HTTP request.
            tallies = [vars(state.parent_req or state).setdefault("kv_tally", exchange.Tally())]
            if http := exchange.current.get():
                tallies.append(http.tally)
            for tally in tallies:
                tally.unfinished += 1
            state.kv_eviction = (plan, tallies)

    # Here rather than in the engine, which never learns that a stop string ended a sequence.
    @around(RequestState, "make_request_output")
    def _(
        make: Callable[..., Any],
        self: Any,
        new_token_ids: Any,
        pooling_output: Any,
        finish_reason: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        output = make(self, new_token_ids, pooling_output, finish_reason, *args, **kwargs)
        if finish_reason is not None and hasattr(self, "kv_eviction"):
            plan, tallies = self.kv_eviction
            for tally in tallies:
                tally.finish(plan.usage(self.detokenizer.num_output_tokens()))
            if output is not None:
                output.kv_eviction = asdict(tallies[0].usage)
        return output
