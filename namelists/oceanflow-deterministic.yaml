# OceanFlow's simulations by its reference network alone: the paper's FDO.
extends: oceanflow-hindcasts.yaml
run: {directory: runs/oceanflow-deterministic}
ensemble: {members: 1}
components: {ocean: {variant: deterministic}}
