# OceanFlow's simulations by its reference network with Perlin noise: the paper's FDO+Perlin.
extends: oceanflow-hindcasts.yaml
run: {directory: runs/oceanflow-perlin}
components: {ocean: {variant: perlin}}
