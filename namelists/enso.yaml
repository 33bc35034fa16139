# DLESyM-Ocean's 29-year run of 16 members, for ENSO. It overlaps the years that the paper trains on.
# UFS-Replay begins at 1993-12-31T18, and the model starts from two states 4 days apart.
extends: five-years.yaml
run: {directory: runs/enso, start: 1994-01-05, stop: 2023-01-01}
ensemble: {members: 16}
