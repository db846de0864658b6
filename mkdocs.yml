site_name: UPIX
theme: readthedocs

nav:
  - index.md
  - Guide:
      - guide/tutorial.md
      - guide/models.md
      - guide/numpyro.md
      - guide/external.md
      - guide/results.md
      - guide/diagnostics.md
      - guide/sizes.md
      - guide/methods.md
      - guide/parallel.md
  - Case studies:
      - case-studies/spectral-lines.md
      - case-studies/layered-earth.md
  - Algorithms:
      - algorithms/default.md
      - algorithms/estimators.md
      - algorithms/jumps.md
      - algorithms/exact.md
      - algorithms/hierarchies.md
      - algorithms/smc.md
      - algorithms/vi.md
      - algorithms/vmp.md
  - Extending:
      - extending/mcmc.md
      - extending/moves.md
      - plugins.md
      - architecture.md
  - Reference:
      - reference/glossary.md
      - reference/api.md
      - reference/plugin-api.md
      - limits.md
      - benchmarks.md
      - calibration.md
      - reference/references.md

validation:
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [upix_core, plugins]
          options:
            filters: ["!^_", "!^(by_shape|elementwise|holders|registry|resample|places)$"]
            docstring_options: {warn_missing_types: false}
            extensions: [griffe_sphinx]
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
