"""What torchrun says of this process. Reading it needs no torch."""

import os


def launched_world() -> int:
    """How many ranks a launcher started, or 0 if this process stands alone."""
    launched = all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"))
    return int(os.environ["WORLD_SIZE"]) if launched else 0


def launched_rank() -> int:
    return int(os.environ["RANK"]) if launched_world() else 0
