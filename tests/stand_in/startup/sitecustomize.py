"""Python imports this as it starts, which is how the stand-in reaches child processes."""

import os
import traceback

import stand_in

try:
    stand_in.install()
except Exception:  # Python would only warn, and the test would pass on the CPU.
    traceback.print_exc()
    os._exit(1)
