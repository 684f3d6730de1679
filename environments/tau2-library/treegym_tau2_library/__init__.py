"""A public library's help desk, as a tau2 domain."""

import treegym_tau2_airline  # noqa: F401  (loads tau2 quietly, before any module here imports it)
