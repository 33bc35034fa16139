# The tutorial's counterfactual: the same years, with normal winds in the western and central Pacific in late 1991.
extends: westerlies.yaml
run:
  directory: runs/westerlies-twin
  branch: {from: runs/westerlies, at: 1991-09-01}
edits:
  - fields: [u10, v10]
    replace: climatology
    region: {lat: [-10, 10], lon: [140, -140], taper: 5}
    from: 1991-09-01
    until: 1992-01-01
