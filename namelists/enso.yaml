# DLESyM-Ocean's 29-year run of 16 members, for ENSO. It overlaps the years that the paper trains on.
extends: five-years.yaml
run: {directory: runs/enso, start: 1994-01-01, stop: 2023-01-01}
ensemble: {members: 16}
