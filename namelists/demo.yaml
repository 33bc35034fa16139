# 50 members of a small neural emulator under real winds, from the La Nina of 1988-89 to the El Nino of 1991-92.
run:
  directory: runs/demo
  start: 1988-01-01
  stop: 1992-03-01
  description: >-
    Only the winds vary between years: they are the US Navy's monthly analyses, and the air temperature is a
    climatology. Their trade winds are too strong until mid-1991, which makes the Pacific too cold. The emulator's teacher
    was fitted to years that include these, so agreement with observations is no test. The ensemble's spread imitates the
    teacher's synthetic weather.
ensemble: {members: 50, seed: 0}
components:
  atmosphere:
    type: replay
    path: builtin:winds
    fallback: climatology  # For t2m.
  ocean:
    type: dlesym
    weights: builtin:dlesym-enso  # It emulates the dynamic ocean, and was not trained on observations.
diagnostics:
  sst_anomaly: {field: sst, anomaly: &normal {type: climatology, path: builtin:slab-state}, long_name: SST anomaly}
  nino34_anomaly: {field: sst, anomaly: *normal, region: nino34, long_name: Nino 3.4 anomaly}
history:
  indices:
    every: 1mo
    indices: [nino34_anomaly, nino34, global_sst, ice_extent_north, ice_extent_south]
  monthly:
    variables: [sst_anomaly, sst, ssh, sic]
    every: 1mo
    statistics: [mean, std, q10, q90]
restart: {every: 1y, keep: 2}
