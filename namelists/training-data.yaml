# The slab run under varied forcing that the demo's emulator learns from. Run it before the example `train`.
# The winds of 1982 to 1988 repeat; those from 1989 on are held out.
run:
  directory: runs/training-data
  start: 2001-01-01
  stop: 2057-01-01
ensemble: {members: 2, seed: 1}
components:
  atmosphere: {type: replay, path: builtin:winds, cycle: [1982, 1988], fallback: climatology}
  ocean: {type: slab, grid: hpx16, step: 1d}
edits:
  - {fields: t2m, add: 3, from: 2008-01-01, until: 2011-01-01}
  - {fields: t2m, add: -3, from: 2011-07-01, until: 2014-07-01, ramp: 30d}
  - {fields: ws10, scale: 1.3, from: 2017-01-01, until: 2020-01-01}
  - {fields: ws10, scale: 0.75, from: 2020-04-01, until: 2023-04-01, ramp: 30d}
  - {fields: t2m, add: 1.5, from: 2026-10-01, until: 2030-10-01}
  - {fields: ws10, scale: 1.15, from: 2029-03-01, until: 2033-03-01}
  - {fields: t2m, add: -1.5, from: 2031-05-01, until: 2035-05-01}
  - {fields: ws10, scale: 0.87, from: 2034-08-01, until: 2037-08-01}
  - {fields: t2m, add: 2.5, from: 2040-02-01, until: 2042-02-01, region: {lon: [100, 290], taper: 20}}
  - {fields: t2m, add: -2.5, from: 2040-08-01, until: 2042-08-01, region: {lon: [290, 100], taper: 20}}
  - {fields: t2m, add: -2.5, from: 2043-06-01, until: 2045-06-01, region: {lon: [100, 290], taper: 20}}
  - {fields: t2m, add: 2.5, from: 2043-12-01, until: 2045-12-01, region: {lon: [290, 100], taper: 20}}
  - {fields: t2m, add: 1, from: 2054-06-01, until: 2055-06-01}
  - {fields: ws10, scale: 1.1, from: 2055-01-01, until: 2056-01-01}
history:
  training:
    variables: [sst, sic, sit, thetao, ws10, t2m]
    every: 4d
    members: true
restart: {every: 10y}
