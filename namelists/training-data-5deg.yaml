# The example `training-data` on a lat-lon grid. Run it before `train-oceanflow` and `train-phyoceancast`.
extends: training-data.yaml
run: {directory: runs/training-data-5deg}
ensemble: {members: 3}
components:
  ocean: {grid: 5deg}
history:
  training: {every: 8d}
