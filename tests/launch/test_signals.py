"""A scheduler and its launcher may each send SIGTERM, and the run must still save."""

import asyncio
import signal

import pytest

from treegym.system import interrupts


def test_a_second_sigterm_does_not_cut_saving_short():
    saved = []

    async def work():
        try:
            signal.raise_signal(signal.SIGTERM)
            await asyncio.sleep(60)
        finally:
            signal.raise_signal(signal.SIGTERM)
            await asyncio.sleep(0)
            saved.append(True)

    with pytest.raises(interrupts.Interrupted):
        interrupts.run(work())
    assert saved
