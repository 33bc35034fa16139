# Blob 2.0 with normal winds from May to August. The counterfactual is ours, and not the paper's.
# Then: esmdriver compare runs/blob-twin runs/blob --from 2019-06-01 --event 'blob > 1.5'
extends: blob.yaml
run:
  directory: runs/blob-twin
  branch: {from: runs/blob, at: 2019-05-01}
edits:
  - fields: [ws10]
    replace: {type: climatology, path: era5-climatology.zarr}
    region: {name: northeast_pacific, taper: 5}
    from: 2019-05-01
    until: 2019-09-01
    ramp: 8d
