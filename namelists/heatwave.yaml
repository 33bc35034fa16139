# A warm spell of the slab in the central Pacific, on embedded data. heatwave-twin.yaml asks what the winds did.
run:
  directory: runs/heatwave
  start: 1982-10-01
  stop: 1983-10-01
  description: >-
    The winds are the US Navy's analyses, in which the trade winds fail during the El Nino of 1982-83. The warmth is the
    slab model's answer to them, through less evaporation and mixing. It is not the observed warming, which was larger
    and came from ocean dynamics that this model lacks.
ensemble: {members: 50, seed: 0}
components:
  atmosphere: {type: replay, path: builtin:winds, fallback: climatology}
  ocean: {type: slab, grid: hpx16, weather: 3}  # Three times the usual weather, for a wider ensemble.
diagnostics:
  warmth:
    field: sst
    anomaly: &normal {type: climatology, path: builtin:slab-state}
    region: {lat: [-12, 3], lon: [-150, -125]}
    long_name: SST anomaly in the central Pacific
  hot: {field: sst, anomaly: *normal, at_least: 0.5, long_name: chance of being 0.5 K warmer than normal}
history:
  monthly: {variables: [sst, hot], every: 1mo, members: true}
  box: {indices: [warmth], every: 1mo}
restart: {every: 3mo, keep: 4}
