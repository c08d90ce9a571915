"""From settings to a loaded model: its source, checkpoint, adapter and engine."""

import os

# torch reads this on import. Left on, it compiles some plain operations on a GPU, and fails where
# there is no C compiler.
os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")
# And this at its first allocation. Every pass reads all weights, which on small pages overruns the
# processor's table of them.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
