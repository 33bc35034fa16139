# DLESyM-Ocean's case study of the Antarctic sea-ice minimum of 2023. antarctic-ice-twin.yaml is its counterfactual.
extends: five-years.yaml
run: {directory: runs/antarctic-ice, start: 2023-01-01, stop: 2023-10-01}
diagnostics:
  ice_anomaly: {field: sic, anomaly: {type: climatology, path: ufs-climatology.zarr}}
history:
  monthly: {variables: [sst, sic, ice_anomaly], region: southern_ocean, members: true}
  circle: {variables: [ice_anomaly], every: 4d, time: instant, region: {lat: [-75, -55]}, average: lat}
  indices: {indices: [ice_extent_south, ice_area_south, global_anomaly, nino34_anomaly]}
