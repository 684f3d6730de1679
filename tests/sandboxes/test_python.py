import pytest

ORDINARY = """
import atexit, dataclasses, multiprocessing, os, pickle, subprocess, sys, tempfile, threading, time

@dataclasses.dataclass
class Point:
    x: int
    def __add__(self, other):
        return Point(self.x + other.x)

def square(n):
    return n * n

if __name__ == "__main__":
    print(pickle.loads(pickle.dumps(Point(1) + Point(2))))
    with tempfile.TemporaryDirectory() as folder, open(os.path.join(folder, "a"), "w") as file:
        print(file.write("héllo"))
    with multiprocessing.get_context("fork").Pool(2) as pool:
        print(pool.map(square, [2, 3]))
    subprocess.run([sys.executable, "-c", "import mpmath; print('child')"])
    atexit.register(print, "last", end="")
    threading.Thread(target=lambda: (time.sleep(0.05), print("thread"))).start()
"""


def test_ordinary_python_runs(box):
    result = box.run(ORDINARY)
    assert (result.stdout, result.stderr) == ("Point(x=3)\n5\n[4, 9]\nchild\nthread\nlast", "")


def test_two_runs_draw_different_random_numbers(box):
    code = """
import random, numpy, sympy
print(random.random(), numpy.random.rand(), numpy.random.default_rng().random(), sympy.randprime(2, 10**15))
"""
    first, second = (box.run(code).stdout.split() for _ in range(2))
    assert len({*first, *second}) == 8


def test_a_traceback_shows_the_snippets_lines_and_none_of_ours(box):
    result = box.run("def half(n):\n    return n / 0\nhalf(1)", echo=True)
    assert [line.strip() for line in result.stderr.splitlines() if line.strip(" ~^")] == [
        "Traceback (most recent call last):",
        'File "<snippet>", line 3, in <module>',
        "half(1)",
        'File "<snippet>", line 2, in half',
        "return n / 0",
        "ZeroDivisionError: division by zero",
    ]


@pytest.mark.parametrize(
    ("code", "exit_code", "said"),
    [
        ("", 0, ""),
        ("exit(3)", 3, ""),
        ("raise SystemExit('no')", 1, "no"),
        ("import os; os._exit(5)", 5, ""),
        ("import os; os.abort()", 134, ""),
        ("import os; os.closerange(3, 99)", 0, ""),
        ("x = (", 1, "x = ("),
        ("\0", 1, "null bytes"),
        ("input()", 1, "EOFError"),
        ("def f(): f()\nf()", 1, "RecursionError"),
        ("import os; os.write(2, b'\\xff')  # \ud800", 0, "\ufffd"),
    ],
)
def test_ways_to_end(box, code, exit_code, said):
    result = box.run(code)
    assert result.exit_code == exit_code and said in result.stderr and "treegym" not in result.stderr


@pytest.mark.parametrize(
    ("code", "shown"),
    [
        ("1\n'a' * 2", "'aa'\n"),
        ("print(1)", "1\n"),
        ("x = 1", ""),
        ("'é';", ""),
        ("if True:\n    1", ""),
        ("", ""),
    ],
)
def test_echo_prints_a_last_bare_expression(box, code, shown):
    assert box.run(code, echo=True).stdout == shown


def test_nothing_is_echoed_unless_asked(box):
    assert box.run("1 + 1").stdout == ""


def test_a_session_keeps_variables_through_an_error(box):
    with box.session() as session:
        session.run("x = 2\ndef fail():\n    raise KeyError(x)")
        assert "raise KeyError(x)" in session.run("fail()").stderr
        assert session.run("x + 1", echo=True).stdout == "3\n"
        assert "NameError" in box.run("x").stderr
