"""tau2-bench behind treegym's interface. Only `airline.py` knows of a particular domain."""

from treegym_tau2_airline import upstream  # noqa: F401  (first, so that it is what loads tau2)
from treegym_tau2_airline.adapter import Tau2Environment
from treegym_tau2_airline.domain import Domain

__all__ = ["Domain", "Tau2Environment"]
