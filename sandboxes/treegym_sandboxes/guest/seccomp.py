"""The system-call filter: a job cannot leave its process group, its namespaces or its memory account."""

import errno
import socket
import struct

from treegym_sandboxes.guest.kernel import NEW_NAMESPACES

# Each call has its number on x86_64, then on aarch64.
_ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}

_REFUSED = {
    # Changing namespaces and mounts
    "mount": (165, 40),
    "umount2": (166, 39),
    "pivot_root": (155, 41),
    "unshare": (272, 97),
    "setns": (308, 268),
    "open_tree": (428, 428),
    "move_mount": (429, 429),
    "fsopen": (430, 430),
    "fspick": (433, 433),
    "mount_setattr": (442, 442),
    # Reaching into other processes
    "ptrace": (101, 117),
    "process_vm_readv": (310, 270),
    "process_vm_writev": (311, 271),
    "pidfd_getfd": (438, 438),
    "ioprio_set": (251, 30),
    "sched_setattr": (314, 274),
    # Memory that belongs to no process, or that outlives one
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    "mq_open": (240, 180),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    # Large parts of the kernel that no calculation needs
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
    "io_uring_setup": (425, 425),
    "syslog": (103, 116),
    # A filter cannot read its flags. The C library falls back on `clone`.
    "clone3": (435, 435),
}
# These seem to succeed, so `start_new_session=True` runs, and one signal to the group still reaches everyone.
_IGNORED = {"setsid": (112, 157), "setpgid": (109, 154)}
# The call, which argument, and the values allowed. A process id of 0 means the caller.
_RESTRICTED = {
    "socket": ((41, 198), 0, (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6)),
    "prlimit64": ((302, 261), 0, (0,)),
    "sched_setaffinity": ((203, 122), 0, (0,)),
    "sched_setscheduler": ((144, 119), 0, (0,)),
    "sched_setparam": ((142, 118), 0, (0,)),
    "setpriority": ((141, 140), 0, (0,)),
}
_SETPRIORITY, _CLONE = (141, 140), (56, 220)

_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16
_X32 = 0x40000000


def _step(operation: int, value: int, skip_if_so: int = 0, skip_if_not: int = 0) -> bytes:
    return struct.pack("=HBBI", operation, skip_if_so, skip_if_not, value)


def _when(number: int, steps: list[bytes]) -> list[bytes]:
    return [_step(_IF_EQUAL, number, 0, len(steps)), *steps]


def _refuse_unless(argument: int, allowed: tuple[int, ...]) -> list[bytes]:
    tests = [_step(_IF_EQUAL, value, len(allowed) - index) for index, value in enumerate(allowed)]
    refuse = _step(_RETURN, _FAIL | errno.EPERM)
    return [_step(_LOAD, _ARGUMENTS + 8 * argument), *tests, refuse, _step(_LOAD, _NUMBER)]


def build_filter(machine: str) -> bytes:
    if machine not in _ARCHITECTURES:
        raise SystemExit(f"The sandbox runs on {' and '.join(_ARCHITECTURES)}, not on {machine}.")
    column, architecture = _ARCHITECTURES[machine]
    absent = _step(_RETURN, _FAIL | errno.ENOSYS)
    steps = [_step(_LOAD, _ARCHITECTURE), _step(_IF_EQUAL, architecture, 1), absent]
    steps += [_step(_LOAD, _NUMBER), _step(_IF_ANY_BIT, _X32, 0, 1), absent]
    for numbers in _REFUSED.values():
        steps += _when(numbers[column], [absent])
    for numbers in _IGNORED.values():
        steps += _when(numbers[column], [_step(_RETURN, _FAIL)])
    for numbers, argument, allowed in _RESTRICTED.values():
        steps += _when(numbers[column], _refuse_unless(argument, allowed))
    steps += _when(_SETPRIORITY[column], _refuse_unless(1, (0,)))
    flags = [_step(_LOAD, _ARGUMENTS), _step(_IF_ANY_BIT, NEW_NAMESPACES, 0, 1)]
    steps += _when(_CLONE[column], [*flags, _step(_RETURN, _FAIL | errno.EPERM)])
    return b"".join([*steps, _step(_RETURN, _ALLOW)])
