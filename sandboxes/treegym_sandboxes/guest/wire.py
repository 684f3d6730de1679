"""Frames between the host and the guest: a fixed header, then `length` bytes."""

import struct

REQUEST = struct.Struct("<BIQdI")
"""Flags, job number, memory in bytes, time limit in seconds, length of the code."""
END, KEEP, ECHO = 1, 2, 4

REPLY = struct.Struct("<BII")
"""Kind, job number, length."""
READY, STDOUT, STDERR, DONE = range(4)

OUTCOME = struct.Struct("<BB?")
"""The body of DONE: exit code, the limit that was passed, and whether the job's variables live on."""
WITHIN_LIMITS, TIME, MEMORY, PROCESSES, OUTPUT = range(5)

CALL = struct.Struct("<BQI")
"""From the guest's server to a job: flags, memory in bytes, length of the code."""

KILLED = 137
