# DLESyM-Ocean's 5-year run of 50 members under ERA5. The paper's other experiments extend it. It needs your data.
# Train the weights, and make the climatology with `esmdriver prepare era5-climatology.yaml`.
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
    initial: [{path: ufs.zarr}, {path: era5/*.nc}]
diagnostics:
  global_anomaly: {field: sst, anomaly: &normal {type: climatology, path: era5-climatology.zarr}}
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
