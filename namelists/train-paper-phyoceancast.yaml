# PhyOceanCast at its paper's size, on GLORYS12 and ERA5. Give it to `prepare`, and then to `train`.
model:
  type: phyoceancast
  depth: [0.49, 1.54, 2.65, 3.82, 5.08, 6.44, 7.93, 9.57, 11.41, 13.47, 15.81, 18.5, 21.6, 25.21, 29.44, 34.43, 40.34,
          47.37, 55.76, 65.81, 77.85, 92.32, 109.73, 130.67, 155.85, 186.13, 222.48, 266.04, 318.13, 380.21, 453.94,
          541.09, 643.57, 763.33, 902.34, 1062.44]
prepare:
  output: phyoceancast.zarr
  start: 1993-01-01
  stop: 2021-01-01  # With the test year, 2020.
  time: mean
  states: {path: glorys/*.nc}  # Daily means.
  forcing: {path: era5/*.nc}
train:
  directory: runs/phyoceancast
  data: phyoceancast.zarr
  years: {train: [1993, 2018], validate: [2019, 2019]}
  batch: 6
  micro_batch: 1
  rollout: {calls: 7, members: 4, starts: 6, every: 50}
  stages:
    - {epochs: 1000, recompute: false}
compute: {processes: 6}
