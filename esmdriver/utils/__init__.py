"""Plumbing that knows nothing of climate: a disk cache, background threads, timers and progress bars."""
