"""`reaper.py OWNER IMPORT_ROOT`: sleeps until its input ends, then removes the owner's containers.

A running container ends by itself when its host is killed. This is for one that was made but not yet
started, or that is stuck.
"""

import sys
import time


def main() -> None:
    sys.stdin.buffer.read()
    sys.path.append(sys.argv[2])
    from treegym_sandboxes.docker.engine import connect, remove_containers

    api = connect()
    remove_containers(api, sys.argv[1])
    time.sleep(1)  # the daemon may still have been creating one
    remove_containers(api, sys.argv[1])


if __name__ == "__main__":
    main()
