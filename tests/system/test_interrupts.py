import subprocess
import sys

PROGRAM = """
import asyncio, sys
from treegym.system import interrupts

async def work():
    try:
        print("ready", flush=True)
        await asyncio.sleep(600)
    finally:
        print("saved", flush=True)

interrupts.run(work())
"""


def test_a_signal_stops_a_run_whose_stderr_has_no_reader():
    command = [sys.executable, "-c", PROGRAM]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as run:
        try:
            assert run.stdout.readline() == "ready\n"
            run.stderr.close()
            run.terminate()
            run.wait(60)
        finally:
            run.kill()
        assert run.stdout.read() == "saved\n"
