site_name: esmdriver
site_dir: build/site
strict: true
use_directory_urls: false
exclude_docs: |
  /site/hooks.py
  __pycache__/
hooks: [docs/site/hooks.py]
extra_css: [site/style.css]

theme:
  name: readthedocs
  highlightjs: false  # It would be loaded from another host.
  navigation_depth: 2

markdown_extensions:
  - codehilite: {guess_lang: false, noclasses: true}
  - toc: {permalink: true}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Overview: index.md
  - Getting started:
      - installation.md
      - concepts.md
      - Tutorial: tutorial.md
  - Recipes:
      - recipes.md
      - studies.md
      - stepping.md
      - sensitivity.md
      - era5.md
      - published.md
      - fme.md
      - weights.md
      - coupling.md
      - prepare.md
      - training.md
      - papers.md
      - external.md
      - plugins.md
      - hpc.md
      - gpu.md
  - Reference:
      - commands.md
      - namelist.md
      - reference.md
      - inputs.md
      - experiments.md
      - output.md
      - scores.md
      - keeping.md
      - slab.md
      - dynamic.md
      - dlesym.md
      - oceanflow.md
      - phyoceancast.md
      - performance.md
      - architecture.md
  - Python API: api.md
  - Troubleshooting: troubleshooting.md
