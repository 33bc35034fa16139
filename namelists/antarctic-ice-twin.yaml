# The same winter under a normal atmosphere over the Southern Ocean: what the ocean's initial state alone would bring.
extends: antarctic-ice.yaml
run:
  directory: runs/antarctic-ice-twin
  branch: {from: runs/antarctic-ice, at: 2023-01-01}
edits:
  - fields: [ws10, z1000, olr]
    replace: {type: climatology, path: era5-climatology.zarr}
    region: {lat: [-90, -35], taper: 10}
    from: 2023-01-01
