# Trains builtin:oceanflow-enso on the output of the example `training-data-enso-5deg`.
model:
  type: oceanflow
  grid: 5deg
  frame: 8d
  fields: [sst, sic, sit, ssh, uo, vo]
  forcing: [u10, v10, ws10, t2m]
  forcing_time: mean
  seasons: 12
  anomalies: [sst, sic, sit, ssh, uo, vo, u10, v10, ws10, t2m]
  local: true
  embedding: 6
  at_least: {sst: 271.35}  # The freezing point.
  reference: {widths: [64, 64], blocks: [1, 1]}
  velocity: {widths: [16, 16], blocks: [1, 0]}
  factors: 2
  kernel: 5
  expansion: 2
  context: 16
  response: 48
  noise: value
  lattice: 6
  renew: true
  members: 6
  references: 6
train:
  directory: runs/train-oceanflow-enso
  data: runs/training-data-enso-5deg/history/training.zarr
  years: {train: [2001, 2017], validate: [2018, 2018]}
  about: >-
    A small OceanFlow network that emulates the dynamic ocean. It was trained on that model's runs under synthetic winds,
    and saw no observation. It is good for demonstrations and tests, not for science. Its El Nino is a response to the
    winds that it is given, and no forecast.
  batch: 4
  micro_batch: 4
  samples: 2000
  validation_samples: 32
  balance_after: 2
  ema: 0.99
  stages:
    - {part: reference, epochs: 20, rate: 5e-3, recompute: false}
    - {part: reference, epochs: 5, samples: 1000, calls: 6, score: all, rate: 2e-3, average: true, recompute: false}
    - {part: reference, epochs: 3, samples: 300, calls: 20, score: all, rate: 5e-4, average: true, recompute: false}
    - {part: flow, epochs: 1, samples: 400, rate: 6e-3, recompute: false}
