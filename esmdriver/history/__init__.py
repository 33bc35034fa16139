"""Output: streams reduce frames over time and members, and stores keep the records."""
