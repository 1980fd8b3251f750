"""Shows attention backends physical lengths. The runner's own stay logical, for its sampler."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from vllm.v1.attention.backend import CommonAttentionMetadata

from vllm_kvevict.engine.worker.batch import upload


class Lengths:
    def __init__(self, max_tokens: int, device: torch.device) -> None:
        self.unread = torch.zeros(max_tokens, dtype=torch.int32, device=device)
        """For each request of the batch, how many of its positions the backend does not read."""
        self.unread_on_host: Tensor | None = None
        self._buffers: dict[object, Tensor] = {}
        self._served: set[object] = set()

    def add_builder(self, key: object) -> None:
        """Each gets a buffer of its own, at an address that graphs can capture."""
        self._buffers[key] = torch.zeros_like(self.unread)

    def shorten(self, unread: np.ndarray) -> None:
        self._served.clear()
        self.unread_on_host = torch.from_numpy(unread.astype(np.int32))
        self.unread[: len(unread)] = upload(unread, self.unread.device)

    def restore(self) -> None:
        if self.unread_on_host is not None:
            self.unread.zero_()
        self.unread_on_host = None

    @contextlib.contextmanager
    def shortened(self, unread: np.ndarray) -> Iterator[None]:
        self.shorten(unread)
        yield
        self.restore()

    @property
    def bypassed(self) -> bool:
        """Whether some builder did not ask for the shortened lengths."""
        return self.unread_on_host is not None and self._served != self._buffers.keys()

    def physical(self, key: object, common: CommonAttentionMetadata) -> CommonAttentionMetadata:
        lengths = self._buffers[key][: len(common.seq_lens)]
        if common.seq_lens.data_ptr() == lengths.data_ptr():  # a capture that calls `build`
            return common
        self._served.add(key)
        torch.sub(common.seq_lens, self.unread[: len(lengths)], out=lengths)
        common = common.replace(seq_lens=lengths, _num_computed_tokens_cache=None)
        if (unread := self.unread_on_host) is not None:
            assert common.seq_lens_cpu_upper_bound is not None
            common.seq_lens_cpu_upper_bound = on_host = common.seq_lens_cpu_upper_bound.clone()
            on_host[: len(unread)] -= unread
            common.max_seq_len = int(on_host.max())
        return common
