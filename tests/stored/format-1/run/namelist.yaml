run:
  start: '2001-01-01'
  stop: '2001-01-04'
  calendar: standard
  directory: /runs/flock
ensemble:
  members: 3
  seed: 0
  perturb: []
components:
  ocean:
    type: flock
    grid: hpx1
    step: 1d
    initial: []
    noise: 0.0
    imports: ws10
    units: m s-1
    role: sea
edits: []
history:
  out:
    component: ocean
    variables:
    - place
    indices: []
    every: 2d
    time: mean
    members: true
    statistics:
    - mean
    grid: native
restart:
  every: 1y
  keep: 1
compute:
  device: auto
  precision: auto
