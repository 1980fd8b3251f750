"""Describes the sketches that `recall` keeps of evicted entries, after a request's metadata.

A sketch holds a key at 4 bits a channel, and a value at 2. A code stands for `low + code * step`,
with a `low` and a `step` for each *stretch* of sketches. A key's codes span the stretch's range,
and a value's lie around its mean. Each eviction sketches the unfinished stretch again, so the
sketches depend only on which entries were evicted.

Each head's side slots are read as *lines* of 16 words. A stretch has these lines:

1. Four float32s for each channel: the keys' lows, their steps, and the same for the values.
2. A *tile* for each 16 sketches, with a line for each word of a sketch: the key's, then the
   value's. The low bits of a word hold its first channel.
"""

from dataclasses import dataclass
from functools import cached_property

KEY_BITS = 4
VALUE_BITS = 2
VALUE_STEP = 0.996
"""In standard deviations. It gives the least error for normal numbers at 2 bits."""
MIN_STEP = 1e-20
ROUND_UP = 0.501
"""Not a half, as a cache with few bits would put many numbers exactly between two codes."""
STRETCH = 512
TILE = 16
LINE_BYTES = 4 * TILE
NUM_CLASSES = 64
"""Sketches fall into classes by their index modulo this. A query fetches at most one of each."""


@dataclass(frozen=True)
class SketchLayout:
    head_size: int
    slot_bytes: int

    @property
    def is_possible(self) -> bool:
        return self.head_size % TILE == 0 and self.slot_bytes >= LINE_BYTES

    @cached_property
    def lines_per_slot(self) -> int:
        return self.slot_bytes // LINE_BYTES

    @cached_property
    def scale_lines(self) -> int:
        return 4 * self.head_size // TILE

    @cached_property
    def tile_lines(self) -> int:
        return self.head_size * (KEY_BITS + VALUE_BITS) // 32

    def first_line(self, metadata_bytes: int) -> int:
        """Return where the sketches begin: in the first slot that the metadata never reaches."""
        return -(-metadata_bytes // self.slot_bytes) * self.lines_per_slot

    def num_lines(self, num_sketches: int) -> int:
        num_stretches = -(-num_sketches // STRETCH)
        num_tiles = -(-num_sketches // TILE)
        return num_stretches * self.scale_lines + num_tiles * self.tile_lines

    def num_slots(self, metadata_bytes: int, num_sketches: int) -> int:
        """Count the side slots of a head, for its metadata and that many sketches."""
        num_lines = self.first_line(metadata_bytes) + self.num_lines(num_sketches)
        return -(-num_lines // self.lines_per_slot)
