# The DLESyM-Ocean paper's case at full size, with random weights: for timing only.
# On a CPU a year of this takes several minutes. For a quick look: --set run.length=16d
run:
  directory: runs/benchmark
  start: 2019-01-01
  length: 5y
ensemble: {members: 50, seed: 0}
components:
  atmosphere: {type: climatology}
  ocean:
    type: dlesym
    weights: random
    grid: hpx64
    widths: [136, 64, 34]
    fields: [sic, sit, ssh, thetao, so, uo, vo]  # 23 channels, with five levels.
    depth: [0.5, 25, 50, 100, 200]
    forcing: [ws10, t2m, u10]  # The paper's are ws10, z1000 and olr.
history:
  monthly:
    variables: [sic, sit, ssh, thetao, so, uo, vo]
    every: 1mo
    statistics: [mean, std]
restart: {every: 5y, keep: 1}
compute: {device: auto, precision: auto}
