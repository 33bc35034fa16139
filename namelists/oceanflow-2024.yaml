# OceanFlow's 120-day simulations from 10 days of 2024. The paper does not say which days, so these are ours.
# First extend the store: esmdriver prepare train-paper-oceanflow.yaml --set prepare.stop=2025-01-01
extends: oceanflow-hindcasts.yaml
run:
  directory: runs/oceanflow-2024
  start: {from: 2024-01-02, to: 2024-01-11, every: 1d}
