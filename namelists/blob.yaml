# DLESyM-Ocean's case study of Blob 2.0, the marine heatwave of 2019. blob-twin.yaml is its counterfactual.
extends: five-years.yaml
run: {directory: runs/blob, start: 2019-01-01, stop: 2019-10-01}
diagnostics:
  blob:
    field: sst
    anomaly: {type: climatology, path: ufs-climatology.zarr}
    region: &box {lat: [34, 47], lon: [-147, -128]}  # The paper only draws its box, so this one is ours.
    long_name: SST anomaly of the Blob
  column: {field: thetao, region: *box, long_name: temperature under the Blob}
  heat: {field: thetao, heat_content: 100}
history:
  monthly: {variables: [sst, heat], members: true}
  indices: {indices: [blob, column, global_anomaly, nino34_anomaly]}
restart: {every: 1mo, keep: 9}
