# The same hindcasts under ERA5's climatology: the paper's DLESyM-Ocean-AC.
extends: hindcasts.yaml
run: {directory: runs/hindcasts-climatology}
components:
  atmosphere: {type: climatology, path: era5-climatology.zarr}
