# DLESyM-Ocean's 5-year run of 50 members under ERA5. The paper's other experiments extend it. It needs your data.
# Train the weights, and `esmdriver prepare ufs-climatology.yaml`. The twins also need era5-climatology.yaml.
run:
  directory: runs/five-years
  start: 2019-01-01
  stop: 2024-01-01
ensemble: {members: 50, seed: 0}
components:
  atmosphere: {type: replay, path: era5/*.nc}  # u10, v10, z at 1000 hPa and ttr, to 8 days after the stop.
  ocean:
    type: dlesym
    weights: dlesym-ocean.safetensors
    initial:  # UFS-Replay is two stores. The atmosphere's has the ice, which it gives as 0 on land.
      - {path: ufs/mom6.zarr}
      - {path: ufs/fv3.zarr, mask: {land: land}}
diagnostics:
  global_anomaly: {field: sst, anomaly: &normal {type: climatology, path: ufs-climatology.zarr}}
  nino34_anomaly: {field: sst, anomaly: *normal, region: nino34, long_name: Nino 3.4 anomaly}
history:
  monthly:
    variables: [sst, ssh, sic, sit]
    every: 1mo
    statistics: [mean, std]
  indices:
    indices: [global_anomaly, nino34_anomaly, ice_extent_north, ice_extent_south]
    every: 1mo
  equator: {variables: [thetao, so], every: 1mo, region: equatorial_pacific, average: lat}
  zonal: {variables: [thetao, so], every: 1mo, average: lon}
restart: {every: 1y, keep: 2}
