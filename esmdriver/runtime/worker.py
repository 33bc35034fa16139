"""One of the processes that `compute.processes` starts beside the leader."""

import json
import os
import pkgutil
import sys
import time

from esmdriver.errors import RunError
from esmdriver.parallel.communicator import CommunicationError
from esmdriver.parallel.launch import follow_parent, joined
from esmdriver.runtime.stopping import Stopper


def main() -> None:
    """Reads its orders from standard input, joins the other processes, and does its part."""
    address, rank, size, name, namelist = json.loads(sys.stdin.readline())
    follow_parent()
    job = pkgutil.resolve_name(name)
    stopper = Stopper(None, time.monotonic())
    with stopper.listening():
        print("ready", flush=True)
        os.dup2(2, 1)
        try:
            with joined(address, rank, size, rank, True) as communicator:
                job(namelist, communicator, stopper)
        except RunError as error:
            # The leader reports any other error, but of this one it sees only that a process has gone.
            if type(error) is CommunicationError:
                print(f"error in process {rank}: {error}", file=sys.stderr)
            sys.exit(error.exit_code)


if __name__ == "__main__":
    main()
