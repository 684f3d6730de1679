import socket
import sysconfig
from concurrent.futures import ThreadPoolExecutor

import pytest


def test_a_host_file_cannot_be_read(box, tmp_path):
    (key := tmp_path / "key.txt").write_text("42")
    for path in (key, f"/proc/1/root{key}", __file__):
        result = box.run(f"print(open({str(path)!r}).read())")
        assert result.stdout == ""
        assert "FileNotFoundError" in result.stderr or "PermissionError" in result.stderr


def test_only_numpy_and_sympy_are_installed(box):
    result = box.run(f"""
import glob, importlib.util, os
print(list(filter(importlib.util.find_spec, ["numpy", "sympy", "pytest", "treegym", "treegym_sdk"])))
for root in "/opt/python/lib", "/usr/lib", "/usr/local/lib", "/lib":
    assert not glob.glob(root + "/python*/*-packages/*"), root
assert not os.path.exists({sysconfig.get_path("purelib") + "/pytest"!r})
""")
    assert (result.stdout, result.stderr) == ("['numpy', 'sympy']\n", "")


def test_a_host_variable_cannot_be_seen(box):
    result = box.run("import os; print(os.environ, open('/proc/self/environ').read())")
    assert "HOME" in result.stdout
    assert "swordfish" not in result.stdout


def test_a_loopback_server_cannot_be_reached(box):
    with socket.create_server(("127.0.0.1", 0)) as server:
        result = box.run(f"import socket; socket.create_connection({server.getsockname()}, 5)")
        assert "unreachable" in result.stderr or "refused" in result.stderr
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_snippet_is_not_root_and_cannot_write_outside_its_scratch(box):
    result = box.run("""
import os
assert os.getuid() != 0 and "CapEff:\\t0000000000000000" in open("/proc/self/status").read()
paths = "/", "/opt", "/dev", "/usr", "/proc/sys/kernel/core_pattern"
print([path for path in paths if os.access(path, os.W_OK)])
""")
    assert (result.stdout, result.stderr) == ("[]\n", "")


def test_another_snippet_cannot_be_seen_or_signalled(box):
    with box.session() as other:
        other.run("import os; open('mine', 'w').close(); open('/dev/shm/mine', 'w').close(); x = 7")
        result = box.run("""
import os, signal
assert os.uname().nodename == "sandbox" and os.getppid() == 1
print(os.listdir("/tmp"), os.listdir("/dev/shm"))
print({int(name) for name in os.listdir("/proc") if name.isdigit()} - {os.getpid()})
os.kill(1, signal.SIGKILL)
os.kill(-1, signal.SIGKILL)
""")
        assert result.stdout == "[] []\n{1}\n"
        assert "ProcessLookupError" in result.stderr
        assert other.run("print(x, os.listdir())").stdout == "7 ['mine']\n"


def test_earlier_code_and_output_are_not_in_a_later_snippets_memory(box):
    for _ in range(3):
        assert box.run("print('needle-4711-in-hay')").stdout == "needle-4711-in-hay\n"
    result = box.run("""
import re
found = size = 0
with open("/proc/self/mem", "rb", 0) as memory:
    for line in open("/proc/self/maps").readlines():
        if line.split()[1].startswith("rw"):
            start, end = (int(part, 16) for part in line.split()[0].split("-"))
            memory.seek(start)
            size += len(data := memory.read(end - start))
            found += len(re.findall(rb"needle-\\d+-in-hay", data))
print(found, size > 1e7)
""")
    assert (result.stdout, result.stderr) == ("0 True\n", "")


def test_nothing_of_a_run_is_left_for_the_next(box):
    first = box.run("""
import os, subprocess, sympy
sympy.pi = 3
subprocess.Popen(["sleep", "1000"], start_new_session=True)
for _ in range(1500):
    os.mkdir("d"); os.chdir("d")
os.chmod("/tmp/d", 0)
""")
    assert (first.exit_code, first.stderr) == (0, "")
    result = box.run(
        "import os, sympy; print(sympy.pi, os.listdir(), sum(map(str.isdigit, os.listdir('/proc'))))"
    )
    assert result.stdout == "pi [] 2\n"


def test_the_filter_guards_the_walls_and_the_first_process(box):
    result = box.run("""
import ctypes, os, resource
assert os.uname().nodename == "sandbox"
print(ctypes.CDLL(None).unshare(0x10000000))
for attempt in (
    lambda: resource.prlimit(1, resource.RLIMIT_NOFILE, (8, 8)),
    lambda: os.setpriority(os.PRIO_PROCESS, 1, 19),
    lambda: os.memfd_create("uncounted"),
):
    try:
        attempt()
    except OSError:
        print("refused")
os.nice(1)
""")
    assert result.stdout.split() == ["-1", "refused", "refused", "refused"]
    assert result.exit_code == 0


def test_many_threads_each_get_their_own_result(box):
    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(lambda n: box.run(f"print({n} * 2)").stdout, range(60)))
    assert results == [f"{n * 2}\n" for n in range(60)]
