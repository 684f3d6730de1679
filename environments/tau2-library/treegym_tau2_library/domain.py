"""The library as a tau2 domain, laid out like `tau2.domains.airline.environment`."""

from pathlib import Path

from tau2.environment.environment import Environment

from treegym_tau2_library.app_tools import AppTools
from treegym_tau2_library.catalogue import catalogue
from treegym_tau2_library.desk_tools import DeskTools
from treegym_tau2_library.records import LibraryDB

_POLICY = Path(__file__).with_name("policy.md").read_text(encoding="utf-8")


def get_environment(db: LibraryDB | None = None) -> Environment:
    db = catalogue().model_copy(deep=True) if db is None else db
    return Environment("library", _POLICY, tools=DeskTools(db), user_tools=AppTools(db))
