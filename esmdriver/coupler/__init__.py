"""Brings each model the fields that it imports: from sources, through edits, or from other models."""
