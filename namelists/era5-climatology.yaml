# For `prepare`: ERA5's daily climatology of 1994 to 2018, as a normal atmosphere. It needs your data.
prepare:
  output: era5-climatology.zarr
  climatology: daily
  start: 1994-01-01
  stop: 2019-01-01
  forcing: {path: era5/*.nc}
  fields: [ws10, z1000, olr]
  grid: 1deg
