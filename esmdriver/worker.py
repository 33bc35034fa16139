"""One of the processes that `compute.processes` starts beside the leader."""

import json
import os
import pkgutil
import sys
import time

from esmdriver.errors import RunError
from esmdriver.launch import follow_parent, joined
from esmdriver.stopping import Stopper


def main() -> None:
    address, rank, size, name, namelist = json.loads(sys.stdin.readline())
    follow_parent()
    job, stopper = pkgutil.resolve_name(name), Stopper(None, time.monotonic())
    with stopper.listening():
        print("ready", flush=True)
        os.dup2(2, 1)
        try:
            with joined(address, rank, size, rank, True) as team:
                job(namelist, team, stopper)
        except RunError as error:
            sys.exit(error.exit_code)  # The leader reports it.


if __name__ == "__main__":
    main()
