import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.docker import need_docker
from tests.support.needs import need
from treegym_sandboxes.docker.engine import connect

SCRIPT = Path(__file__).parents[2] / ".ci" / "with-docker"


@pytest.mark.slow
def test_a_private_daemon_is_removed_after_a_failure_and_leaves_its_neighbour_alone():
    need_docker()
    need(shutil.which("dockerd", path=f"{os.environ['PATH']}:/usr/sbin"), "dockerd is not installed")
    need(os.geteuid() == 0 or os.environ.get("CI"), "starting a daemon needs root")
    command = "echo $DOCKER_HOST; docker images --quiet && exit 3"
    result = subprocess.run([SCRIPT, "sh", "-c", command], capture_output=True, text=True)
    assert result.returncode == 3, result.stderr
    (address,) = result.stdout.split()
    assert address != os.environ["DOCKER_HOST"]
    assert not Path(address.removeprefix("unix://")).parent.exists()
    with connect() as neighbour:
        assert neighbour.ping()
