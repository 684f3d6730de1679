import asyncio

import pytest

from treegym_sandboxes import SandboxError, SandboxPool


def test_sessions_cancelling_and_closing(backend):
    async def scenario():
        pool = SandboxPool(backend, concurrency=2, timeout=600)
        try:
            await pool.start()
            await asyncio.gather(*(pool.run(f"x = {key}", session=key) for key in (0, 1)))
            assert (await pool.run("x", session=0, echo=True)).stdout == "0\n"
            await pool.end_session(0)
            await pool.end_session("never used")
            assert "NameError" in (await pool.run("x", session=0)).stderr
            await pool.end_session(0)

            sleep = "import time; time.sleep(600)"
            first = asyncio.create_task(pool.run(sleep, session=1))
            assert (await pool.run("print(2)")).stdout == "2\n"  # beside the sleeper
            second = asyncio.create_task(pool.run(sleep))
            third = asyncio.create_task(pool.run("print(3)"))
            assert not (await asyncio.wait([third], timeout=0.5))[0]  # both places are taken
            first.cancel()
            assert (await third).stdout == "3\n"
            assert "NameError" in (await pool.run("x", session=1)).stderr
        finally:
            await pool.close()
        for late in (second, pool.run("1")):
            with pytest.raises(SandboxError, match="closed"):
                await late

    asyncio.run(scenario())
