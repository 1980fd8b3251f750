"""Tells the forward pass where to record a step's queries."""

import numpy as np
import torch

from vllm_kvevict.cache.cached_layers import Pages
from vllm_kvevict.cache.page_tables import PageTables
from vllm_kvevict.cache.query_buffer import NOWHERE
from vllm_kvevict.engine.worker.batch import Batch, upload
from vllm_kvevict.kernels.base import Kernels


class QueryRecorder:
    """Serves one `LayerGroup`. Its state is in arrays by `req_index`, so a step needs no loop."""

    def __init__(self, kernels: Kernels, max_num_seqs: int, max_num_pages: int) -> None:
        self.kernels = kernels
        self.queries = kernels.layers.queries
        self.tables = PageTables(kernels.layers, max_num_seqs, max_num_pages)
        self.recording = False
        """Whether this step has a query to record."""
        self._sizes = np.zeros(max_num_seqs, np.int64)
        """The size of the buffer that each request records into, or 0."""

    def start(self, req_index: int, pages: Pages, size: int) -> None:
        self._sizes[req_index] = size
        self.tables.set(req_index, pages)

    def stop(self, req_index: int) -> None:
        self._sizes[req_index] = 0

    def expect(self, batch: Batch) -> None:
        """Give the step's tokens their places. A buffer gets the newest that fit."""
        sizes = self._sizes[batch.req_indices]
        self.recording = bool(sizes.any())
        if not self.recording:
            return
        self.tables.flush()
        oldest = (batch.seq_lens - sizes)[batch.token_to_req]
        tokens = np.flatnonzero(batch.positions >= oldest)
        requests = batch.token_to_req[tokens]
        size = sizes[requests]
        columns = [tokens, batch.req_indices[requests], batch.positions[tokens] % size, size]
        on_device = upload(np.array(columns), self.tables.data.device)
        indices, req_indices, places, size_of_token = on_device.unbind()
        if batch.drafts:
            # Only the device knows the true positions. A rejected draft's place is written again
            # later. A draft past the step boundary would displace a query that is needed.
            positions = batch.drafts.positions[indices]
            may_draft = batch.num_scheduled_tokens[requests] <= batch.drafts.max_query_len
            too_far = positions >= batch.drafts.step_boundaries[req_indices]
            too_far &= upload(may_draft, positions.device)
            places = torch.where(too_far, NOWHERE, positions % size_of_token)
        self.kernels.expect_queries(indices, self.tables.data, req_indices, places)

    def reset(self) -> None:
        if self.recording:
            self.queries.reset()
        self.recording = False
