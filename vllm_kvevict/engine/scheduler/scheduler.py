"""Overrides vLLM's scheduler. It decides how many entries survive, and when."""

import pkgutil
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from vllm.outputs import RequestError
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from vllm_kvevict.engine.config import (
    HEAD_SIZE,
    HOST_TOKENS,
    POOL_TOKENS,
    SLOT_BYTES,
    SLOTS_PER_QUERY,
    server_settings,
)
from vllm_kvevict.engine.features import CONNECTORS, OTHER_MODEL, refuse
from vllm_kvevict.engine.messages import attach_metadata, metadata_of, plan_of, sparse_of
from vllm_kvevict.engine.scheduler import token_limiter
from vllm_kvevict.engine.scheduler.block_manager import EvictingManager
from vllm_kvevict.engine.scheduler.connectors.base import ConnectorAdapter
from vllm_kvevict.engine.scheduler.dry_run import DryRun
from vllm_kvevict.engine.scheduler.forecast import Forecast
from vllm_kvevict.engine.scheduler.other_groups import hook_other_groups
from vllm_kvevict.engine.scheduler.pool_view import PoolView
from vllm_kvevict.engine.scheduler.pressure import Pressure
from vllm_kvevict.engine.scheduler.reports import ReportSender
from vllm_kvevict.engine.scheduler.request_state import DeferredEviction, RequestState
from vllm_kvevict.engine.scheduler.request_table import RequestTable
from vllm_kvevict.engine.scheduler.sizing import max_entries_per_request
from vllm_kvevict.engine.scheduler.step_builder import StepBuilder
from vllm_kvevict.engine.vllm_api import patches
from vllm_kvevict.planning.limits import room_for_entries

if TYPE_CHECKING:
    from vllm.v1.engine.core import EngineCore


class EvictingScheduler(Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        patches.install(patches.Stage.SCHEDULER)
        super().__init__(*args, **kwargs)
        config = self.vllm_config
        cache = self.kv_cache_manager
        all_managers = cache.coordinator.single_type_managers
        self.managers = [each for each in all_managers if isinstance(each, EvictingManager)]
        if not self.managers:
            remedy = f"Lower --max-model-len to the sliding window, if it has one. {OTHER_MODEL}"
            raise refuse("a model that has no full-attention layer", remedy)
        if self.prefill_chunk_alignment > 1:  # no step could end at an eviction between two
            raise refuse("prefill chunks that must be aligned", "Unset VLLM_BATCH_INVARIANT")
        self.pool_tokens = max_entries_per_request(config, self.kv_cache_config)
        self.pool_tokens -= self.num_lookahead_tokens
        setattr(self.cache_config, POOL_TOKENS, self.pool_tokens)
        params = [
            cast(EvictingManager.Params, each.manager_config.params) for each in self.managers
        ]
        setattr(self.cache_config, SLOT_BYTES, min(each.slot_bytes for each in params))
        setattr(self.cache_config, SLOTS_PER_QUERY, max(each.slots_per_query for each in params))
        setattr(self.cache_config, HEAD_SIZE, params[0].head_size)

        host_tokens = getattr(self.cache_config, HOST_TOKENS)
        self.table = RequestTable(self.requests, self.hash_block_size, host_tokens)
        self.dry_run = DryRun()
        self.reports = ReportSender(self.table)
        pool = PoolView(self, self.managers)
        forecast = Forecast(config, pool, self.table)
        max_capacity = server_settings(config).max_capacity
        self.pressure = Pressure(forecast, self.pool_tokens, max_capacity, self.num_spec_tokens)
        self.step_builder = StepBuilder(
            self.table,
            cache,
            self.managers,
            self.pressure,
            self.reports,
            bool(self.num_spec_tokens),
        )

        self.connector_adapter = self._connector_adapter()
        for manager in self.managers:
            manager.connect(self.table.states, pool.num_spare_blocks, self.connector_adapter)
        name = "KVCacheManager.allocate_slots"
        self._admission = patches.wrap_one(cache, name, self._allocate_slots)
        if len(self.managers) < len(all_managers):
            hook_other_groups(cache.coordinator, self.table)

    def _connector_adapter(self) -> ConnectorAdapter:
        block_pool = self.kv_cache_manager.block_pool
        transfer = self.vllm_config.kv_transfer_config
        if self.connector is None or transfer is None:
            return ConnectorAdapter(block_pool)
        name = f"{__package__}.connectors.{CONNECTORS[str(transfer.kv_connector)]}"
        return pkgutil.resolve_name(name)(block_pool, self.connector, self.table)

    def add_request(self, request: Request) -> None:
        plan = plan_of(request.sampling_params)
        if plan and plan.dry_run:
            self.dry_run.plans[request.request_id] = plan
            plan = None
        max_num_tokens = min(request.num_prompt_tokens + request.max_tokens, self.max_model_len) - 1
        peak = plan.peak(max_num_tokens) if plan else max_num_tokens
        room = (
            room_for_entries(plan, max_num_tokens, self.pool_tokens) if plan else self.pool_tokens
        )
        if peak > room:
            # The front end refuses these. Were one to get here, it would block the queue.
            message = f"The request needs {peak} tokens, but the KV pool holds {room}."
            error = RequestError(code="validation_error", message=message)
            self.grammar_compile_error_reqs[request.request_id] = error
        elif plan and plan.first_eviction <= max_num_tokens:
            if plan.pressure:
                self.table.set_state(request, self.pressure.add(request, plan, max_num_tokens))
            else:
                self.table.set_state(request, RequestState(plan, max_num_tokens))
        if plan:
            self.table.plans[request.request_id] = plan
        sparse = sparse_of(request.sampling_params)
        if sparse is not None:
            self.table.set_sparse(request, sparse)
        self.connector_adapter.add_request(request)
        super().add_request(request)

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        self._break_deadlock_on_host()
        self.table.host.begin_step()
        self._admission.enable(False)  # it would cost each running request two calls
        output = super().schedule(throttle_prefills)
        if self.table.states or self.table.sparse or self.connector_adapter.has_stale_blocks:
            attach_metadata(output, self.step_builder.build(output))
        return output

    def _break_deadlock_on_host(self) -> None:
        """Preempt as vLLM would for blocks, but only among the requests that hold host pages."""
        holders = self.table.host.deadlocked(self.running)
        if holders:
            request = max(reversed(holders), key=self.pressure.pool.priority)
            self.running.remove(request)
            self._preempt_request(request, time.monotonic(), drop_stale_output=True)

    def _get_local_prefix_cache_hit(
        self, request: Request, max_cache_hit_length: int | None = None
    ) -> tuple[KVCacheBlocks, int, int, bool]:
        """Begin to check admissions. vLLM calls this for each newcomer, after all that run."""
        self._admission.enable(True)
        return super()._get_local_prefix_cache_hit(request, max_cache_hit_length)

    def _clip_prefill_chunk_end(self, request: Request, start: int, count: int) -> int:
        """Limit a request's tokens in this step. vLLM calls this last, and for decodes too."""
        if self.table.sparse and request.request_id in self.table.sparse:
            self.step_builder.reading.append(request)
        state = self.table.states.get(request.request_id)
        if state and count > 0 and start + count >= state.quiet_until:
            self.step_builder.busy[request.request_id] = None
            count = token_limiter.num_new_tokens(request, state, start, count)
            if state.plan.recalls and request.status == RequestStatus.RUNNING:
                count *= self.table.host.allows(request.request_id, state, start + count)
        # vLLM clips a single token only for aligned chunks or several MTP modules. We refuse both.
        return super()._clip_prefill_chunk_end(request, start, count) if count > 1 else count

    def _allocate_slots(
        self,
        allocate_slots: Callable[..., KVCacheBlocks | None],
        request: Request,
        *args: object,
        **kwargs: object,
    ) -> KVCacheBlocks | None:
        """Admit a newcomer only with the host pages that its evictions need."""
        if request.num_computed_tokens:  # after a load
            return allocate_slots(request, *args, **kwargs)
        host = self.table.host
        state = self.table.states.get(request.request_id)
        num_pages = 0
        if (
            state
            and not isinstance(state, DeferredEviction)
            and request.request_id not in host.held
        ):
            position = max(request.num_tokens, state.plan.first_eviction)
            num_pages = host.num_to_begin(state.plan, position, state.max_num_tokens)
        if num_pages > host.num_spare:
            host.refused.add(request.request_id)
            return None
        blocks = self._allocate_beside_others(allocate_slots, request, *args, **kwargs)
        if blocks is None:
            self.dry_run.note_shortage(self.current_step, self.running)
        else:
            host.take(request.request_id, num_pages)
        return blocks

    def _allocate_beside_others(
        self,
        allocate_slots: Callable[..., KVCacheBlocks | None],
        request: Request,
        *args: object,
        **kwargs: object,
    ) -> KVCacheBlocks | None:
        """Admit a newcomer only if it leaves the blocks that others need before they can evict."""
        pressure = self.pressure
        if not pressure.requests:
            return allocate_slots(request, *args, **kwargs)
        cache = self.kv_cache_manager
        watermark = cache.watermark_blocks
        is_tight = pressure.is_tight_for(request)
        if is_tight:
            cache.watermark_blocks += pressure.blocks_to_leave(request) * len(self.managers)
        try:
            blocks = allocate_slots(request, *args, **kwargs)
        finally:
            cache.watermark_blocks = watermark
        if blocks is not None:
            num_cached_tokens = cast(int, kwargs.get("num_new_computed_tokens", 0))
            pressure.note_admitted(request, is_tight, num_cached_tokens)
            return blocks
        pressure.note_refused()
        state = self.table.states.get(request.request_id)
        if isinstance(state, DeferredEviction) and pressure.should_prefill_in_chunks(
            request, state
        ):
            self.table.set_state(request, RequestState(state.asked, state.max_num_tokens))
        return None

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        step = metadata_of(scheduler_output)
        self.reports.add_explanations(step)
        by_client = super().update_from_output(scheduler_output, model_runner_output)
        self.connector_adapter.after_step(step)
        self.reports.attach(by_client.values())
        return by_client

    def _update_waiting_for_remote_kv(self, request: Request) -> None:
        self.connector_adapter.end_load(
            request, request.request_id in self.failed_recving_kv_req_ids
        )
        super()._update_waiting_for_remote_kv(request)

    def has_finished_requests(self) -> bool:
        """Keep the engine stepping until the blocks that are held for a connector are free."""
        return super().has_finished_requests() or self.connector_adapter.num_held_blocks > 0

    def _preempt_request(
        self, request: Request, timestamp: float, drop_stale_output: bool = False
    ) -> None:
        super()._preempt_request(request, timestamp, drop_stale_output)
        self.step_builder.remove(request.request_id)
        self.table.restart(request.request_id)
        self.dry_run.note_shortage(self.current_step, [request, *self.running])

    def _free_request(self, request: Request, delay_free_blocks: bool = False) -> Any:
        result = super()._free_request(request, delay_free_blocks)
        self.step_builder.remove(request.request_id)
        self.table.remove(request.request_id)
        self.pressure.remove(request.request_id)
        self.dry_run.remove(request)
        return result


class AsyncEvictingScheduler(EvictingScheduler, AsyncScheduler):
    pass


def hold_back(core: "EngineCore", presets: list[str]) -> None:
    """Begin no more evictions under these presets. `EngineCore` runs this as a method."""
    cast(EvictingScheduler, core.scheduler).pressure.forecast.held_back = frozenset(presets)
