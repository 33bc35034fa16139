# 50 members of a small neural emulator of the slab ocean, under three years of real winds.
run:
  directory: runs/demo
  start: 1989-07-01
  stop: 1992-07-01
  description: >-
    Only the winds vary between years: they are the US Navy's monthly analyses, and the air temperature is a
    climatology. There are no ocean dynamics, so there is no real El Nino here. The ensemble's spread comes from the
    slab model's synthetic weather, which the emulator has learned to imitate.
ensemble: {members: 50, seed: 0}
components:
  atmosphere:
    type: replay
    path: builtin:winds
    fallback: climatology  # For t2m.
  ocean:
    type: dlesym
    weights: builtin:dlesym-demo  # It emulates the slab model, and was not trained on observations.
history:
  monthly:
    variables: [sst, sic]
    every: 1mo
    statistics: [mean, std, q10, q90]
  indices:
    every: 1mo
    indices: [global_sst, nino34, ice_extent_north, ice_extent_south]
restart: {every: 1y, keep: 2}
