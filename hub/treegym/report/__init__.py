"""`report.html`: one page for a profile or a training run, which needs no network and no other file."""

from treegym.report.page import write_report

__all__ = ["write_report"]
