"""Users' own tasks. A file gives the same rows however it was saved, or an error that says where."""

from treegym.tasks.files.rows import Row, refuse_bad_rows
from treegym.tasks.files.sources import read_rows

__all__ = ["Row", "read_rows", "refuse_bad_rows"]
