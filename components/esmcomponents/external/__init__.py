"""Models that were built and trained elsewhere."""
