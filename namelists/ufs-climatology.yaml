# For `prepare`: UFS-Replay's daily climatology of 1994 to 2018. It needs your data.
# The emulator learns UFS-Replay's ocean, so its anomalies are from this. Another product would add its own bias to them.
prepare:
  output: ufs-climatology.zarr
  climatology: daily
  start: 1994-01-01
  stop: 2019-01-01
  forcing: {path: ufs/mom6.zarr, fallback: {path: ufs/fv3.zarr, mask: {land: land}}}
  fields: [sst, ssh, sic]
  grid: hpx64  # The model's.
