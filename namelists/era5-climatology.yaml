# For `prepare`: the daily ERA5 climatology of 1994 to 2018 that the paper's experiments use. It needs your data.
prepare:
  output: era5-climatology.zarr
  climatology: daily
  start: 1994-01-01
  stop: 2019-01-01
  forcing: {path: era5/*.nc}
  fields: [ws10, z1000, olr, sst, sic]
  grid: 1deg
