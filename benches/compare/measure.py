"""Runs a command, and prints a line of JSON when it starts and one when it ends. Its stdout is thrown away.

A process inherits its parent's size in ru_maxrss. This parent is under 10 MiB, which the harness is not.
"""

import json
import os
import signal
import sys
import time

# varved waits for good for a server that does not answer, so a command is killed after this long.
DEADLINE_S = 1800


def main() -> None:
    quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    started = time.monotonic()
    pid = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet)
    print(json.dumps({"pid": pid, "started": started}), flush=True)
    signal.signal(signal.SIGALRM, lambda *_: os.kill(pid, signal.SIGKILL))
    signal.alarm(DEADLINE_S)
    _, status, usage = os.wait4(pid, 0)
    ended = {
        "seconds": time.monotonic() - started,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak_mib": usage.ru_maxrss / 1024,
        "exit_code": os.waitstatus_to_exitcode(status),
    }
    print(json.dumps(ended))


if __name__ == "__main__":
    main()
