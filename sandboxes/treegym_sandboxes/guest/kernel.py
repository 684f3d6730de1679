"""The Linux calls that Python does not wrap."""

import ctypes
import os

NEW_NAMESPACES = 0x7E020000  # mount, cgroup, UTS, IPC, user, pid, network
NO_DEVICES_OR_SETUID = 6
BIND = 4096
NOBODY = 65534
MACHINE = os.uname().machine

_SET_DUMPABLE, _SET_SECCOMP, _SET_NO_NEW_PRIVILEGES = 4, 22, 38
_CLONE = {"x86_64": 56, "aarch64": 220}

# PyDLL holds the GIL through a call, as a fork must.
_libc = ctypes.PyDLL(None, use_errno=True)


def _call(name: str, *arguments: object) -> int:
    widened = [ctypes.c_ulong(value) if isinstance(value, int) else value for value in arguments]
    result = getattr(_libc, name)(*widened)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def fork_into_namespaces(exit_signal: int) -> int:
    """Like `unshare` and `fork`, for one fork less. The caller must have no other thread."""
    return _call("syscall", _CLONE[MACHINE], NEW_NAMESPACES | exit_signal, 0, 0, 0, 0)


def mount(source: str, target: str, flags: int, options: str = "") -> None:
    """`source` is a kind of file system, or a folder with `BIND`."""
    _call("mount", source.encode(), target.encode(), source.encode(), flags, options.encode())


def mount_proc() -> None:
    mount("proc", "/proc", NO_DEVICES_OR_SETUID | 8)  # and nothing executable


def set_inspectable(inspectable: bool) -> None:
    """Whether other processes of the same user may open this one's memory and descriptors."""
    _call("prctl", _SET_DUMPABLE, inspectable, 0, 0, 0)


def drop_capabilities() -> None:
    header = (ctypes.c_uint32 * 2)(0x20080522, 0)
    _call("capset", header, (ctypes.c_uint32 * 6)())


class _Filter(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("program", ctypes.c_char_p))


def install_filter(program: bytes) -> None:
    _call("prctl", _SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    _call("prctl", _SET_SECCOMP, 2, ctypes.byref(_Filter(len(program) // 8, program)), 0, 0)
