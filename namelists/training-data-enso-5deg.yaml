# The example `training-data-enso` on a lat-lon grid. Run it before `train-oceanflow-enso`.
extends: training-data-enso.yaml
run: {directory: runs/training-data-enso-5deg}
components:
  atmosphere: {grid: 5deg}
  ocean: {grid: 5deg}
