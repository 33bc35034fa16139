# Trains builtin:oceanflow-demo on the output of the example `training-data-5deg`.
model:
  type: oceanflow
  grid: 5deg
  frame: 8d
  fields: [sst, sic, sit, thetao]
  depth: [75, 150, 300]
  forcing: [ws10, t2m]
  forcing_time: mean
  seasons: 24
  anomalies: [sst, sic, sit, thetao, ws10, t2m]
  local: true
  embedding: 6
  at_least: {sst: 271.35, thetao: 271.35}  # The slab's freezing point.
  reference: {widths: [32, 48], blocks: [1, 1]}
  velocity: {widths: [16, 16], blocks: [1, 0]}
  factors: 2
  kernel: 5
  expansion: 2
  context: 16
  response: 48
  lattice: 3
  renew: true
  members: 6
  references: 6
train:
  directory: runs/train-oceanflow
  data: runs/training-data-5deg/history/training.zarr
  years: {train: [2001, 2052], validate: [2053, 2056]}
  about: >-
    A small OceanFlow network that emulates the slab model. It was trained on slab runs, not on observations, and is
    good for demonstrations and tests, not for science. It has no ocean dynamics, and its spread imitates the slab's
    synthetic weather.
  batch: 4
  micro_batch: 4
  samples: 2000
  validation_samples: 32
  rollout: {calls: 12, members: 8, starts: 6, every: 10}
  balance_after: 2
  ema: 0.99
  stages:
    - {part: reference, epochs: 14, rate: 5e-3, recompute: false}
    - {part: reference, epochs: 3, samples: 1000, calls: 5, score: all, rate: 2e-3, average: true, recompute: false}
    - {part: reference, epochs: 2, samples: 300, calls: 16, score: all, rate: 5e-4, average: true, recompute: false}
    - {part: flow, epochs: 1, samples: 240, calls: 4, score: all, rate: 6e-3, recompute: false}
