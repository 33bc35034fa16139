# The tutorial: the El Nino of 1991-92, on embedded data. westerlies-twin.yaml asks what the westerly winds did.
run:
  directory: runs/westerlies
  start: 1990-09-01  # A year early, so that the waves have adjusted to the winds.
  stop: 1992-07-01
  description: >-
    The winds are the US Navy's monthly analyses, and the air temperature is a climatology. This is a forced simulation,
    and no forecast. These years are among those to which the ocean model was fitted.
ensemble: {members: 20, seed: 0}
components:
  atmosphere: {type: replay, path: builtin:winds, fallback: climatology}
  ocean: {type: dynamic, grid: hpx16}
diagnostics:
  nino34_anomaly:
    field: sst
    anomaly: {type: climatology, path: builtin:slab-state}
    region: nino34
    long_name: Nino 3.4 anomaly
history:
  index: {indices: [nino34_anomaly], every: 1mo}
  monthly: {variables: [sst, ssh], every: 1mo, members: true}
  winds: {variables: [u10, v10, ws10], every: 1d, statistics: [mean]}
restart: {every: 3mo, keep: 8}
