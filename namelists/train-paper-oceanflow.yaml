# OceanFlow at its paper's size, on GLORYS12 and ERA5. Give it to `prepare`, and then to `train`.
model:
  type: oceanflow
  depth: [0.49, 2.65, 5.08, 7.93, 11.41, 15.81, 21.6, 29.44, 40.34, 55.76, 77.85, 92.32, 109.73, 130.67, 155.85, 186.13,
          222.48, 266.04, 318.13, 380.21, 453.94, 541.09, 643.57]
prepare:
  output: oceanflow.zarr
  start: 1993-01-01
  stop: 2021-01-01  # With the test year, 2020.
  time: mean
  states: {path: glorys/*.nc}  # Daily means.
  forcing: {path: era5/*.nc}  # At least 12 UTC of each day.
train:
  directory: runs/oceanflow
  data: oceanflow.zarr
  years: {train: [1993, 2017], validate: [2018, 2019]}
  batch: 8
  micro_batch: 1
  rollout: {calls: 30, members: 10, starts: 8, every: 10}
  stages:
    - {part: reference, epochs: 50, recompute: false}
    - {part: flow, epochs: 3, rate: 2e-4}
compute: {processes: 8}
