# The counterfactual of `heatwave`: the same year, with the trade winds back to normal from March.
extends: heatwave.yaml
run:
  directory: runs/heatwave-twin
  branch: {from: runs/heatwave, at: 1983-03-01}
edits:
  - fields: [ws10]
    replace: climatology
    region: {lat: [-25, 15], lon: [170, -100], taper: 5}
    from: 1983-03-01
    ramp: 8d
