"""Runs Python with the given arguments on two stand-in cards."""

import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from stand_in import StandIn

os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | StandIn(cards=2).environment)
