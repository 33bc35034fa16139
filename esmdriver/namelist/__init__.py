"""Reads and checks namelists.

`text` reads YAML into a tree of text, with `extends` and `--set` applied. `values.validate` types that tree by a
schema: `schema` for a run or a campaign, and `training` for preparing and training. Their sections are in `period`,
`output`, `sources`, `regions` and `prepare`. The docstrings of those classes are printed in docs/reference.md.
"""
