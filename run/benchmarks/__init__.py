"""The sections of run/bench.py."""
