# Trains builtin:phyoceancast-demo on the output of the example `training-data-5deg`.
model:
  type: phyoceancast
  grid: 5deg
  frame: 8d
  fields: [sst, sic, sit, thetao]
  depth: [75, 150, 300]
  forcing: [ws10, t2m]
  seasons: 24
  local: true
  embedding: 6
  at_least: {sst: 271.35, thetao: 271.35}  # The slab's freezing point.
  features: 48
  graph: {encoder: 4, mesh: 2, hops: 2, width: 32, heads: 2, layers: 1}
  physics: {width: 8, scales: 1, depth_width: 4, depth_heads: 1, memory: 1}
  widths: [16, 32, 32]
  blocks: 1
  kernel: 5
  guess: true
  sampler: {steps: 10, highest: 40, lowest: 0.08}
  dropout: 0
  draws: 2
train:
  directory: runs/train-phyoceancast
  data: runs/training-data-5deg/history/training.zarr
  years: {train: [2001, 2052], validate: [2053, 2056]}
  about: >-
    A small PhyOceanCast network that emulates the slab model. It was trained on slab runs, not on observations, and is
    good for demonstrations and tests, not for science. It has no ocean dynamics, and its spread imitates the slab's
    synthetic weather.
  batch: 4
  micro_batch: 4
  samples: 2000
  validation_samples: 32
  rollout: {calls: 12, members: 8, starts: 6, every: 10}
  weight_decay: 0
  ema: 0.99
  stages:
    - {part: guess, epochs: 8, rate: 5e-3, decay: cosine, average: false, recompute: false}
    - {part: guess, epochs: 2, samples: 1000, calls: 4, score: all, rate: 1.5e-3, decay: cosine, recompute: false}
    - {part: denoiser, epochs: 5, rate: 5e-3, decay: cosine, recompute: false}
