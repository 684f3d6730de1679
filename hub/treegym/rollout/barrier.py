"""Makes a sampler's batches independent of workers' timing.

Episodes wait here before each call to a local model. Only when all of them are waiting are they let
go, together and in job order, so every round holds the same requests on every run.
"""

import asyncio


class BatchBarrier:
    def __init__(self) -> None:
        self._slots: set[Slot] = set()

    def join(self) -> "Slot":
        slot = Slot(self)
        self._slots.add(slot)
        return slot

    def leave(self, slot: "Slot") -> None:
        self._slots.remove(slot)
        self.release_if_all_wait()

    def release_if_all_wait(self) -> None:
        if all(slot.waiting or slot.absent for slot in self._slots):
            for slot in sorted(self._slots, key=lambda slot: slot.order):
                waiting, slot.waiting = slot.waiting, []
                for future in waiting:
                    if not future.done():
                        future.set_result(None)


class Slot:
    """One place at the barrier, taken by one episode after another."""

    def __init__(self, barrier: BatchBarrier) -> None:
        self.order = 0
        self.waiting: list[asyncio.Future[None]] = []
        self.absent = False
        self._barrier = barrier

    async def wait(self) -> None:
        future = asyncio.get_running_loop().create_future()
        self.waiting.append(future)
        # Never at once: the last to arrive must not run ahead of the others.
        asyncio.get_running_loop().call_soon(self._barrier.release_if_all_wait)
        try:
            await future
        finally:
            if future in self.waiting:
                self.waiting.remove(future)

    def set_absent(self, absent: bool) -> None:
        """Let the others go on while this episode waits for something that one of them may hold."""
        self.absent = absent
        if absent:
            self._barrier.release_if_all_wait()
