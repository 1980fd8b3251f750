"""Names the columns of the integer tables that the kernels read. Both compilers import these."""

# The task table begins with one row for each `KernelTask`, whose fields explain these columns.
FIRST_ENTRY = 0
"""Where the task's entries begin in the flat arrays of its `RaggedBatch`."""
NUM_KEPT = 1
LAST_EVICTION = 2
END = 3
EVICTS = 4
POSITION = 5
CAPACITY = 6
NUM_RECENT = 7
GROUP_SIZE = 8
KEEPS_SLOTS = 9
SCORER = 10
POOL = 11
PREFIX = 12
PROMPT_TOKENS = 13
CARRIED_AT = 14
NUM_QUERIES = 15
BUFFER_SIZE = 16

# The `KeptEntries` before and after the task.
NUM_IMPLICIT = 17
OLD_UNEVEN = 18
OLD_NUM_LISTED = 19
OLD_NUM_REMEMBERED = 20
NEW_NUM_LISTED = 21
NEW_NUM_REMEMBERED = 22
MEMORY_BYTES = 23

# Lists follow the rows. Each has a column for its start in the table, and the next for its length.
# A list of pages has that many for each KV cache group.
PAGES = 24
NUM_PAGES = 25
TARGET_PAGES = 26
NUM_TARGET_PAGES = 27
BUFFER_PAGES = 28
NUM_BUFFER_PAGES = 29
METADATA_PAGES = 30
NUM_METADATA_PAGES = 31
BOUNDS = 32
NUM_BOUNDS = 33
QUOTAS = 34
NUM_QUOTAS = 35
HOST_PAGES = 36
NUM_HOST_PAGES = 37
FIRST_LINE = 38
TASK_WIDTH = 39

# The values of `SCORER`.
POLICY = 0
SNAPKV = 1
READAHEAD = 2

# `RaggedBatch.segments` has one row for each segment.
START = 0
LENGTH = 1
NUM_OLD = 2
"""How many of its entries were kept at the last eviction."""
NUM_ABOVE = 3
NUM_TIES = 4
"""These two count the entries above the threshold of the segment's group, and those at it."""
NUM_SURVIVORS = 5
NUM_HOLES = 6
NUM_MOVERS = 7
SEGMENT_WIDTH = 8

# `RaggedBatch.ranks` orders entries as their scores do, between these two.
SURVIVES = 2**31 - 1
ABSENT = -(2**31)
"""The rank of a probe's entries."""
FLOAT_MAX = 3.4028234663852886e38

# `OwnAttention.tokens` has a row for each token that it serves, after one with their count.
TOKEN = 0
"""The token's index in the step."""
TOKEN_TO_REQ = 1
"""Its row in the step's page table."""
TOKEN_REQ_INDEX = 2
TOKEN_CAPACITY = 3
TOKEN_NUM_IMPLICIT = 4
TOKEN_NUM_ADDED = 5
"""The entries added since the eviction, its own included."""
TOKEN_NUM_SKETCHES = 6
"""A request that has any lists no entry, and all that it kept count as implicit."""
TOKEN_FIRST_LINE = 7
TOKEN_FETCH = 8
TOKEN_WIDTH = 9
