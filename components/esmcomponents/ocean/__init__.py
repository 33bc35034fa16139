"""Ocean and sea-ice models."""
