# The year 2023 with the tropical Pacific's atmosphere of 2022, from March. The counterfactual is ours.
extends: elnino.yaml
run:
  directory: runs/elnino-twin
  branch: {from: runs/elnino, at: 2023-03-01}
edits:
  - fields: [ws10, z1000, olr]
    replace: {year: 2022}
    region: {lat: [-20, 20], lon: [120, -70], taper: 5}
    from: 2023-03-01
    ramp: 8d
