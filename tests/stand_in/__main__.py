"""Runs Python on stand-in cards. Any other arguments are Python's."""

import argparse
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from stand_in import StandIn

parser = argparse.ArgumentParser(prog="python tests/stand_in", description=__doc__, allow_abbrev=False)
parser.add_argument("--cards", type=int, default=2)
parser.add_argument("--log", type=Path, help="a file for its events")
parser.add_argument("--interpret", action="store_true", help="runs the real Triton kernels, slowly")
parser.add_argument("--broken", default="", help="such as conv:wrong, conv:compile, or conv:wrong:1 for card 1 alone")
settings, words = parser.parse_known_args()
os.execve(sys.executable, [sys.executable, *words], os.environ | StandIn(**vars(settings)).environment)
