"""Set-up shared by `tests/` and each environment's own tests."""

import os
import signal
from pathlib import Path

import pytest

ROOT = Path(__file__).parent

# Runtimes built by one test run are reused by the next, and stay out of the user's own cache.
os.environ.setdefault("TREEGYM_HOME", str(ROOT / ".cache" / "treegym"))
# Tests run side by side, where spinning thread pools only slow each other down.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Tests start hundreds of interpreters, which should not each compile the same sources.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# A shell's background job ignores SIGINT, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

try:
    from hypothesis import settings
except ImportError:  # `make test-gpu` needs only torch, transformers and pytest
    pass
else:
    settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
    settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_data():
    """The folder of public test data."""
    from tests.support.needs import need

    folder = ROOT.parent / "shared" / "data"
    if os.environ.get("SKIP_SHARED_DATA") and not folder.is_dir():
        pytest.skip(f"SKIP_SHARED_DATA is set, and the public test data is not at {folder}")
    need(folder.is_dir(), f"the public test data is not at {folder}")
    return folder
