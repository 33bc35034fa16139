"""Sources of forcing."""
