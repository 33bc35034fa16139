# Trains the demo's emulator, builtin:dlesym-demo, on the output of the example `training-data`.
model:
  type: dlesym
  grid: hpx16
  widths: [32, 24, 24]
  dilations: [1, 1, 1]
  blocks: 1
  fields: [sst, sic, sit, thetao]
  depth: [75, 150, 300]
  forcing: [ws10, t2m]
  seasons: 24
  embedding: 12
  at_least: {sst: 271.35, thetao: 271.35}  # The slab's freezing point.
train:
  directory: runs/train
  data: runs/training-data/history/training.zarr
  years: {train: [2001, 2052], validate: [2053, 2056]}
  about: >-
    A small DLESyM-Ocean network that emulates the slab model. It was trained on slab runs, not on observations, and is
    good for demonstrations and tests, not for science. It has no ocean dynamics, and its spread imitates the slab's
    synthetic weather: well in each cell, but too widely for global means and other large areas.
  batch: 4
  samples: 1000
  balance_after: 2
  ema: 0.995
  stages:
    - {epochs: 26, calls: 1, rate: 4e-3, recompute: false}
    - {epochs: 7, calls: 3, rate: 1.5e-3, recompute: false, score: all}
    - {epochs: 2, calls: 10, rate: 4e-4, recompute: false, score: all}
