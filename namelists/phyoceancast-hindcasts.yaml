# PhyOceanCast's 30-day forecasts of 2020, under ERA5. It needs your data.
# Prepare and train train-paper-phyoceancast.yaml first.
# Then: esmdriver score runs/phyoceancast-hindcasts --truth phyoceancast.zarr --climatology 1993 2018 --baseline none
run:
  directory: runs/phyoceancast-hindcasts
  start: {from: 2020-01-01, to: 2020-12-01, every: 1mo}  # The paper's summary gives no dates, so these are ours.
  length: 30d
ensemble: {members: 10, seed: 0}
components:
  atmosphere: {type: replay, path: era5/*.nc}
  ocean:
    type: phyoceancast
    weights: runs/phyoceancast/weights.safetensors
    initial: {path: phyoceancast.zarr}
history:
  # All 145 channels: 11 GB for each start, before compression.
  daily: {variables: [ssh, thetao, so, uo, vo], every: 1d, members: true}
