# The example `coupled` with the dynamic ocean. The direction of the wind comes from the climatology, so it never
# responds to the sea.
# For an emulator in its place: --set 'components.ocean={type: dlesym, weights: builtin:dlesym-enso}'
# An emulator needs no tuning: --set components.atmosphere.tuning=0
extends: coupled.yaml
run: {directory: runs/coupled-enso}
components:
  winds: {type: climatology, fields: [u10, v10]}
  ocean: {type: dynamic, step: 4d, weather: 0}
