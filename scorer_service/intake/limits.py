"""The fixed limits on a request. The settings have those that depend on the machine."""

MAX_REQUEST_BYTES = 2 * 2**20
MAX_JSON_DEPTH = 64
MAX_QUESTIONS = 1024
MAX_OPTIONS = 255
MAX_LEVELS = 10
MAX_DISTINCT_TOKENS = 2**20
MIN_PART_TOKENS = 8
MAX_PART_TOKENS = 2**32 - 1  # What the proto's field holds.
# A larger request costs enough to read that it waits for its turn, apart from the small ones.
SMALL_REQUEST_BYTES = 2**15
# The requests of one stream that a server holds at once.
STREAM_WINDOW = 256
