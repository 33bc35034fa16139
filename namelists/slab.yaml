# 10 members of the physical slab ocean, for two years under the embedded climatology.
run:
  directory: runs/slab
  start: 2001-01-01
  length: 2y
ensemble: {members: 10, seed: 0}
components:
  atmosphere: {type: climatology}
  ocean: {type: slab, grid: hpx16, step: 1d}
history:
  monthly:
    variables: [sst, sic, sit]
    every: 1mo
    statistics: [mean, std]
  indices:
    every: 1mo
    indices: [global_sst, nino34, ice_extent_north, ice_extent_south]
