import subprocess
import sys

import pytest

from tests.support.cli import treegym
from tests.support.envs import COUNTER, write_env

SAYS = """
log = logging.getLogger("treegym.anything")
log.debug("detail"), log.info("note"), log.warning("beware \\x1b[31m")
"""


@pytest.mark.parametrize(
    ("set_up", "expected"),
    [
        ("", ["note", r"Warning: beware \x1b[31m"]),
        ("logging.basicConfig(format='> %(message)s')", [r"> beware \x1b[31m"]),
        ("logging.basicConfig(format='%(levelname)s', level='DEBUG')", ["DEBUG", "INFO", "WARNING"]),
        ("logging.basicConfig(format='%(levelname)s'); ours.setLevel('INFO')", ["INFO", "WARNING"]),
        ("ours.setLevel('ERROR')", []),
        ("ours.addHandler(logging.NullHandler())", []),
    ],
)
@pytest.mark.parametrize("order", ["import treegym\n{}", "{}\nimport treegym"])
def test_a_programs_own_logging_set_up_decides(set_up, expected, order):
    script = f"import logging\nours = logging.getLogger('treegym')\n{order.format(set_up)}\n{SAYS}"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stderr.splitlines() == expected


def test_quiet_and_verbose_change_the_terminal_and_the_run_keeps_its_log(tmp_path):
    env = write_env(tmp_path, "chatty", COUNTER + "\nprint('loaded \\x1b[31m')\n")
    command = [
        "profile",
        env,
        "--model",
        "oracle",
        "--max-tokens",
        9,
        "--limit",
        1,
        "--out",
        tmp_path / "out",
    ]
    warning = "Warning: model.max_tokens has no effect on the scripted model oracle."
    assert treegym(*command, "-q").stderr.splitlines() == [warning]
    log = (tmp_path / "out" / "run.log").read_text()
    assert warning in log and r"loaded \x1b[31m" in log and "Started a worker" not in log
    shown = treegym("--verbose", *command).stderr
    assert "Started a worker" in shown and "Resuming" in shown and "\x1b" not in shown
    assert (tmp_path / "out" / "run.log").read_text().startswith(log)


def test_the_log_says_why_a_run_stopped(tmp_path):
    env = write_env(tmp_path, "broken", COUNTER + "\n    def step(self, message): 1 / 0\n")
    treegym("profile", env, "--model", "idle", "--runtime", "inline", "--out", tmp_path / "out", expect=1)
    assert "ZeroDivisionError" in (tmp_path / "out" / "run.log").read_text()
