# DLESyM-Ocean at its paper's size, on UFS-Replay and ERA5. Give it to `prepare`, and then to `train`.
# For the example `five-years`, copy runs/dlesym/weights.safetensors to dlesym-ocean.safetensors.
model:
  type: dlesym
  depth: [0.5, 25, 50, 100, 200]  # With sic, sit and ssh, 23 fields. The paper does not list its own.
prepare:
  output: dlesym.zarr
  start: 1994-01-01
  stop: 2024-01-01  # With the test years, 2022 and 2023.
  states:  # UFS-Replay is two stores. The atmosphere's has the ice, which it gives as 0 on land.
    - {path: ufs/mom6.zarr}
    - {path: ufs/fv3.zarr, mask: {land: land}}
  forcing: {path: era5/*.nc}
train:
  directory: runs/dlesym
  data: dlesym.zarr
  years: {train: [1994, 2018], validate: [2019, 2021]}
  batch: 8
  samples: 2280  # As many as the years have frames. They are drawn from all phases of the frame.
  micro_batch: 1
  rollout: {calls: 12, members: 8, starts: 8, every: 50}
  stages:
    - {epochs: 1500, calls: 3}
    # The paper gives 600 epochs for 4 to 10 calls, and 100 for each.
    - {epochs: 100, calls: 4, rate: 1e-4}
    - {epochs: 100, calls: 5, rate: 1e-4}
    - {epochs: 100, calls: 6, rate: 1e-4}
    - {epochs: 100, calls: 7, rate: 1e-4}
    - {epochs: 100, calls: 8, rate: 1e-4}
    - {epochs: 100, calls: 10, rate: 1e-4}
compute: {processes: 8}
