# DLESyM-Ocean's weekly 90-day hindcasts of 2022, under ERA5. hindcasts-climatology.yaml has the other forcing.
# Then: esmdriver score runs/hindcasts --climatology 1994 2018 \
#         --truth '{path: ufs/mom6.zarr, fallback: {path: ufs/fv3.zarr, mask: {land: land}}}'
extends: five-years.yaml
run:
  directory: runs/hindcasts
  start: {from: 2022-01-01, to: 2022-12-31, every: 7d}
  length: 90d
history:
  monthly:
  equator:
  zonal:
  indices: {every: 4d, time: instant}
  # 2 GB for each start.
  frames: {variables: [sst, sic, ssh, thetao, so], depth: [50, 200], every: 4d, time: instant, members: true}
