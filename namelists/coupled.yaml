# Two-way coupling: each member of the slab ocean has an energy-balance atmosphere of its own, on another grid.
run:
  directory: runs/coupled
  start: 2001-01-01
  length: 2y
ensemble: {members: 8, seed: 0}
components:
  atmosphere: {type: ebm, grid: 3deg, step: 1d, tuning: 0.8}  # 'forcing: 3.7' doubles its CO2.
  ocean: {type: slab, grid: hpx16, step: 4d, weather: 0}  # The weather is the atmosphere's.
history:
  monthly: {variables: [sst, sic], every: 1mo}
  air: {component: atmosphere, variables: [t2m], every: 1mo}
  indices: {indices: [global_sst, nino34, ice_extent_north, ice_extent_south], every: 1mo}
