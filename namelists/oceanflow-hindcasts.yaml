# OceanFlow's 120-day simulations from the first 20 days of 2020, under ERA5. It needs your data.
# Prepare and train train-paper-oceanflow.yaml first. oceanflow-perlin.yaml, oceanflow-deterministic.yaml,
# oceanflow-forecasts.yaml and oceanflow-2024.yaml extend this one.
# Then: esmdriver score runs/oceanflow-hindcasts --truth oceanflow.zarr --climatology 1993 2017 --baseline none
run:
  directory: runs/oceanflow-hindcasts
  start: {from: 2020-01-02, to: 2020-01-21, every: 1d}  # A run starts at the end of its initial day.
  length: 120d
ensemble: {members: 20, seed: 0}
components:
  atmosphere: {type: replay, path: era5/*.nc}
  ocean:
    type: oceanflow
    weights: runs/oceanflow/weights.safetensors
    initial: {path: oceanflow.zarr}
history:
  # All 93 channels: 58 GB for each start, before compression.
  daily: {variables: [ssh, thetao, so, uo, vo], every: 1d, members: true}
  indices: {indices: [nino34], every: 1d}
