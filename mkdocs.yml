site_name: robust_det
theme: readthedocs
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            filters: ["!^_"]
            docstring_options: { warnings: false }
nav:
  - index.md
  - Guides:
      - publish.md
      - report.md
      - release.md
      - training.md
      - patches.md
      - extend.md
      - adapters.md
      - recipes.md
      - explorer.md
      - art.md
  - Manual:
      - cli.md
      - api.md
      - attacks.md
      - transfer.md
      - corruptions.md
      - models.md
      - masks.md
      - onnx.md
      - black-box.md
      - wrappers.md
      - data.md
      - intervals.md
      - run-folder.md
      - resuming.md
  - Measurements:
      - strength.md
      - performance.md
  - Reference:
      - flags.md
      - names.md
      - functions.md
  - Maintainers:
      - architecture.md
      - contributing.md
