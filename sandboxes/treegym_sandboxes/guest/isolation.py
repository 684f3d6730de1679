"""How jobs are isolated from each other. Each is a process group with an empty scratch folder."""

import contextlib
import itertools
import os
import resource
import signal
import stat
import sys
import tempfile
from pathlib import Path

from treegym_sandboxes.guest import kernel
from treegym_sandboxes.guest.seccomp import build_filter

MAX_FILES = 10_000


class Isolation:
    helpers = 0
    """How many processes of a job's group are ours."""

    def __init__(self, processes: int, disk: int) -> None:
        self.processes = processes
        self.disk = disk

    def fork(self) -> int:
        return os.fork()

    def enter(self) -> None:
        """In the new process. Returns in the process that is to run snippets."""
        raise NotImplementedError

    def clear(self, pid: int) -> None:
        """In the server, once the job's first process has been reaped."""

    def _lock(self, program: bytes, count_processes: bool) -> None:
        if count_processes:  # one more, for the first process of the pid namespace
            _lower(resource.RLIMIT_NPROC, self.processes + 1)
        _lower(resource.RLIMIT_NOFILE, 256)
        _lower(resource.RLIMIT_CORE, 0)
        _write("/proc/self/oom_score_adj", "1000")  # if the machine runs short, snippets go first
        kernel.install_filter(program)


class Namespaces(Isolation):
    """Many jobs at once, each with its own user, pid, mount, IPC and network namespaces."""

    helpers = 1

    def __init__(self, processes: int, disk: int) -> None:
        super().__init__(processes, disk)
        self._filter = build_filter(kernel.MACHINE)
        if os.getuid() == 0:
            # bubblewrap covers parts of root's /proc, and the kernel then refuses a job its own.
            kernel.mount_proc()
            os.setgroups([])
            os.setgid(kernel.NOBODY)
            os.setuid(kernel.NOBODY)
        kernel.set_inspectable(False)
        # Older kernels count a user's processes across namespaces. There, the server's count must do.
        major, minor = (int("".join(itertools.takewhile(str.isdigit, part))) for part in _release()[:2])
        self._counts_apart = (major, minor) >= (5, 14)

    def fork(self) -> int:
        return kernel.fork_into_namespaces(signal.SIGCHLD)

    def enter(self) -> None:
        kernel.set_inspectable(True)
        _write("/proc/self/setgroups", "deny")
        for name in ("uid_map", "gid_map"):
            _write(f"/proc/self/{name}", f"{kernel.NOBODY} {kernel.NOBODY} 1")
        options = f"size={self.disk},nr_inodes={MAX_FILES}"
        kernel.mount("tmpfs", "/tmp", kernel.NO_DEVICES_OR_SETUID, options)
        kernel.mount("/tmp", "/dev/shm", kernel.BIND)
        kernel.mount_proc()
        kernel.drop_capabilities()
        os.chdir("/tmp")
        self._lock(self._filter, self._counts_apart)
        # The first process of a pid namespace ignores its own signals, so snippets run in the second.
        if child := os.fork():
            while (ended := os.wait())[0] != child:
                pass
            os._exit(exit_code(ended[1]))


class Container(Isolation):
    """One job at a time. The container isolates it, and the server, its first process, cleans up after it."""

    def __init__(self, processes: int, disk: int) -> None:
        super().__init__(processes, disk)
        if os.getpid() != 1:
            raise SystemExit("The sandbox must be the first process of its container.")
        self._filter = build_filter(kernel.MACHINE)
        kernel.set_inspectable(False)

    def enter(self) -> None:
        kernel.set_inspectable(True)
        os.chdir("/tmp")
        self._lock(self._filter, True)

    def clear(self, pid: int) -> None:
        with contextlib.suppress(ChildProcessError):
            while True:
                os.wait()
        for folder in ("/tmp", "/dev/shm", "/dev/mqueue"):
            _empty(Path(folder))


class NoIsolation(Isolation):
    """No protection: only the limits that need no isolation apply."""

    def enter(self) -> None:
        folder = self._scratch(os.getppid(), os.getpid())
        folder.mkdir(mode=0o700)
        os.chdir(folder)
        tempfile.tempdir = os.environ["TMPDIR"] = os.environ["HOME"] = str(folder)
        _lower(resource.RLIMIT_FSIZE, self.disk)
        _lower(resource.RLIMIT_CORE, 0)

    def clear(self, pid: int) -> None:
        folder = self._scratch(os.getpid(), pid)
        with contextlib.suppress(OSError):
            _empty(folder)
            folder.rmdir()

    def _scratch(self, server: int, job: int) -> Path:
        return Path(tempfile.gettempdir(), f"treegym-scratch-{server}-{job}")


ISOLATIONS = {"namespaces": Namespaces, "container": Container, "none": NoIsolation}


def exit_code(status: int) -> int:
    """As a shell reports it: 128 + N after signal N."""
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code


def _release() -> list[str]:
    return os.uname().release.split(".")


def _lower(limit: int, value: int) -> None:
    most = resource.getrlimit(limit)[1]
    value = min(value, sys.maxsize if most == resource.RLIM_INFINITY else most)
    resource.setrlimit(limit, (value, value))


def _write(path: str, text: str) -> None:
    descriptor = os.open(path, os.O_WRONLY)
    os.write(descriptor, text.encode())
    os.close(descriptor)


def _empty(root: Path) -> None:
    """Unlike `shutil.rmtree`, this copes with any depth and any permissions, by moving folders to the top."""
    waiting = [root]
    while waiting:
        folder = waiting.pop()
        for path in list(folder.iterdir()):
            if stat.S_ISDIR(path.lstat().st_mode):
                path.chmod(0o700)
                waiting.append(path.rename(root / os.urandom(12).hex()))
            else:
                path.unlink()
        if folder != root:
            folder.rmdir()
