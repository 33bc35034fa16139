# Trains builtin:dlesym-enso on the output of the example `training-data-enso`.
model:
  type: dlesym
  grid: hpx16
  frame: 8d
  widths: [32]
  blocks: 1
  noise: 0  # The paper's one vector moves the whole ocean together, at this small size.
  noise_maps: [2, 2, 2, 4, 4, 4]
  fields: [sst, sic, sit, ssh, uo, vo]
  forcing: [u10, v10, ws10, t2m]
  seasons: 12
  local: true
  embedding: 10
  area_weight: 1
  at_least: {sst: 271.35}  # The freezing point.
train:
  directory: runs/train-dlesym-enso
  data: runs/training-data-enso/history/training.zarr
  years: {train: [2001, 2017], validate: [2018, 2018]}
  about: >-
    A small DLESyM-Ocean network that emulates the dynamic ocean. It was trained on that model's runs under synthetic
    winds, and saw no observation. It is good for demonstrations and tests, not for science. Its El Nino is a response to
    the winds that it is given, and no forecast.
  batch: 4
  micro_batch: 4
  samples: 1000
  validation_samples: 32
  balance_after: 2
  ema: 0.99
  stages:
    - {epochs: 18, samples: 2000, calls: 1, rate: 4e-3, recompute: false}
    - {epochs: 4, calls: 4, rate: 1.5e-3, recompute: false, score: all}
    - {epochs: 2, samples: 300, calls: 12, rate: 3e-4, recompute: false, score: all}
