# The dynamic ocean under synthetic winds, from which the ENSO emulators learn. Run it before `train-dlesym-enso`.
# Each member has winds of its own. None is observed, so the real ones are left for the test.
run:
  directory: runs/training-data-enso
  start: 2001-01-01
  stop: 2019-01-01
ensemble: {members: 10, seed: 1}
components:
  atmosphere: {type: synthetic, grid: hpx16, step: 8d}  # Constant within a frame, so that its mean says all.
  ocean: {type: dynamic, grid: hpx16}
history:
  training:
    component: ocean
    variables: [sst, sic, sit, ssh, uo, vo, u10, v10, ws10, t2m]
    every: 8d
    members: true
restart: {every: 10y}
