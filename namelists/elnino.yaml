# DLESyM-Ocean's case study of the El Nino of 2023. elnino-twin.yaml is its counterfactual.
extends: five-years.yaml
run: {directory: runs/elnino, start: 2023-01-01, stop: 2024-01-01}
diagnostics:
  ssh_anomaly: {field: ssh, anomaly: &normal {type: climatology, path: ufs-climatology.zarr}}
  sst_anomaly: {field: sst, anomaly: *normal}
history:
  monthly: {variables: [sst, ssh], members: true}
  waves: {variables: [ssh_anomaly, sst_anomaly], every: 4d, time: instant, region: equatorial_pacific, average: lat}
restart: {every: 1mo, keep: 12}
