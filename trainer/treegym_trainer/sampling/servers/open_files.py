"""The limit on open files. Each request in flight holds a socket, and shells often allow only 1,024."""

import errno
import resource
from contextlib import suppress

# Child processes inherit the limit, and some programs loop over all of it.
_WANTED = 65536


def raise_limit() -> None:
    """Raise this process's soft limit, as far as the hard limit allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED if hard == resource.RLIM_INFINITY else min(_WANTED, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError):  # macOS has a lower ceiling than it reports
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def explain(error: BaseException) -> str | None:
    """The cause and the fix, if `error` arose because no file descriptor was left. Otherwise None."""
    pending, seen = [error], set()
    while pending:
        cause = pending.pop()
        if isinstance(cause, OSError) and cause.errno in (errno.EMFILE, errno.ENFILE):
            limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            return (
                f"The trainer has run out of file descriptors (its limit is {limit}), so it cannot connect "
                "to its servers. Raise `ulimit -n`, or play fewer episodes at once with `concurrency`."
            )
        seen.add(id(cause))
        inner = [cause.__cause__, cause.__context__, *getattr(cause, "exceptions", ())]
        pending += [each for each in inner if each is not None and id(each) not in seen]
    return None
