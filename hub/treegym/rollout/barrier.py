"""Makes a sampler's batches independent of workers' timing.

Episodes wait here before each call to a local model. Only when all of them are waiting are they let
go, together and in job order, so every round holds the same requests on every run.
"""

import asyncio


class Lockstep:
    def __init__(self) -> None:
        self._seats: set[Seat] = set()

    def join(self) -> "Seat":
        seat = Seat(self)
        self._seats.add(seat)
        return seat

    def leave(self, seat: "Seat") -> None:
        self._seats.remove(seat)
        self.release_if_all_wait()

    def release_if_all_wait(self) -> None:
        if all(seat.waiting or seat.absent for seat in self._seats):
            for seat in sorted(self._seats, key=lambda seat: seat.order):
                waiting, seat.waiting = seat.waiting, []
                for future in waiting:
                    if not future.done():
                        future.set_result(None)


class Seat:
    """One place in the lockstep, taken by one episode after another."""

    def __init__(self, lockstep: Lockstep) -> None:
        self.order = 0
        self.waiting: list[asyncio.Future[None]] = []
        self.absent = False
        self._lockstep = lockstep

    async def wait(self) -> None:
        future = asyncio.get_running_loop().create_future()
        self.waiting.append(future)
        # Never at once: the last to arrive must not run ahead of the others.
        asyncio.get_running_loop().call_soon(self._lockstep.release_if_all_wait)
        try:
            await future
        finally:
            if future in self.waiting:
                self.waiting.remove(future)

    def set_absent(self, absent: bool) -> None:
        """Let the others go on while this episode waits for something that one of them may hold."""
        self.absent = absent
        if absent:
            self._lockstep.release_if_all_wait()
