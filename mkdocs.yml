site_name: robust_det
theme: readthedocs
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
hooks:
  - scripts/reference.py  # adds index.md, flags.md and functions.md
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
      - results.md
      - release.md
      - training.md
      - patches.md
  - Attacks:
      - attacks.md
      - defenses.md
      - black-box.md
  - Models and data:
      - models.md
      - onnx.md
      - masks.md
      - data.md
  - Python:
      - api.md
      - art.md
      - extend.md
  - Reference:
      - flags.md
      - names.md
      - functions.md
      - run-folder.md
      - measurements.md
      - maintainers.md
