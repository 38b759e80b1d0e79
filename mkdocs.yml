site_name: fluximport
site_dir: build/site
hooks: [scripts/mkdocs_hooks.py]

theme:
  name: material
  font: false  # The default fonts come from the network.
  features: [content.code.copy, navigation.sections]

# With --strict, each of these warnings fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., models]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            filters: ["!^_", "^__call__$"]

nav:
  - index.md
  - installing.md
  - Tutorial: tutorial.md
  - Porting: [discovery.md, verification.md, parity.md]
  - Loading weights: [importing.md, models.md, keras.md, rules.md, formats.md, quantized.md, sharding.md]
  - Training and exporting: [adapters.md, optimizers.md, saving.md, pytorch.md]
  - Brain-Harmony: [brainharmony.md, brainharmony-models.md]
  - Reference:
      - Overview: reference/index.md
      - reference/glossary.md
      - reference/api.md
      - reference/rules.md
      - reference/cli.md
      - reference/layers.md
      - reference/errors.md
      - reference/porting.md
      - reference/files.md
      - reference/remote.md
      - reference/weights.md
      - reference/saves.md
      - reference/exports.md
      - reference/optimizers.md
      - reference/brainharmony.md
      - reference/study.md
  - The project: [performance.md, CHANGELOG.md, architecture.md, CONTRIBUTING.md]
