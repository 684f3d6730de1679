"""How large a task file may be. Each limit is far above real use, and is stated in docs/tasks.md."""

MAX_FILE_BYTES = 1 << 30
MAX_ROWS = 1_000_000
MAX_ROW_CHARACTERS = 8_000_000
MAX_DEPTH = 64
