# OceanFlow's simulations by its reference network alone: with Perlin noise, and without.
extends: oceanflow-hindcasts.yaml
run: {directory: runs/oceanflow-variants}
sweep:
  variant: {key: components.ocean.variant, values: [perlin, deterministic]}
