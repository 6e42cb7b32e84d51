# The manual as a site. `make docs` builds it into site/.
site_name: Patchwell
site_description: Turn tomograms and images into a zarr dataset that any trainer can stream.
strict: true
# Pages are files, so that the site can be read from a folder too. Only the search needs a server.
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

# The pages ask nothing of another host. So there are no web fonts, and no `repo_url`, whose stars the theme would fetch.
theme:
  name: material
  font: false
  favicon: theme/logo.svg
  logo: theme/logo.svg
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - navigation.tabs
    - search.highlight
    - toc.follow
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: blue grey
      accent: teal
      toggle: { icon: material/weather-night, name: Switch to dark mode }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: blue grey
      accent: teal
      toggle: { icon: material/weather-sunny, name: Switch to light mode }
extra_css:
  - theme/manual.css

# Only what plain Markdown viewers show too. Headings get the anchors that GitHub gives them.
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search:
      # Dots and brackets part words too, so that `find_points` finds `pw.find_points(scores)`.
      separator: '[\s\-,:=\[\]()"/]+|\.(?!\d)'
  - mkdocstrings:
      handlers:
        python:
          paths: [pipeline, flows]
          options:
            extensions: [docs/theme/docstrings.py]
            docstring_section_style: list
            docstring_options: { returns_multiple_items: false, returns_named_value: false, warn_missing_types: false }
            filters: ["!^_", "^__(len|iter|getitem|contains)__$"]
            inherited_members: true
            members_order: source
            line_length: 80
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_source: false
            show_symbol_type_heading: true

nav:
  - Start:
      - Patchwell: index.md
      - start/installing.md
      - start/tutorial.md
      - start/concepts.md
  - I have…:
      - i-have/relion.md
      - i-have/copick.md
      - i-have/ct-and-mri.md
      - i-have/dicom.md
      - i-have/microscopy.md
      - i-have/kaggle-photos.md
      - i-have/huge-array.md
      - i-have/monai-torchio-nnunet.md
  - How to:
      - how-to/out-of-memory.md
      - how-to/augmentation.md
      - how-to/partial-labels.md
      - how-to/frameworks.md
      - how-to/schedules.md
      - how-to/clusters.md
      - how-to/object-storage.md
      - how-to/reader-plugin.md
  - Reference:
      - Calls and flags:
          - Python API:
              - Overview: reference/api.md
              - reference/api/preparing.md
              - reference/api/datasets.md
              - reference/api/samples.md
              - reference/api/predicting.md
              - reference/api/frameworks.md
              - reference/api/readers.md
          - reference/command.md
          - reference/options.md
      - Inputs:
          - reference/formats.md
          - reference/finding-files.md
          - reference/dicom.md
          - reference/microscopy.md
          - reference/masks.md
          - reference/points.md
          - reference/labels.md
          - reference/plugins.md
      - Preparing:
          - reference/preparing.md
          - reference/resampling.md
          - reference/in-place.md
          - reference/viewing.md
          - reference/versions.md
          - reference/store-format.md
      - Training:
          - reference/datasets.md
          - reference/samples.md
          - reference/normalisation.md
          - reference/targets.md
          - reference/augmentation.md
          - reference/frameworks.md
          - reference/largest-fit.md
      - Predicting:
          - reference/predicting.md
          - reference/picking.md
          - reference/examples.md
      - Running it:
          - reference/deployments.md
          - reference/clusters.md
          - reference/object-storage.md
          - reference/compiling.md
          - reference/platforms.md
      - Limits and errors:
          - reference/limits.md
          - reference/errors.md
          - reference/compatibility.md
          - reference/benchmarks.md
  - Design:
      - design/architecture.md
      - design/performance.md
      - design/contributing.md
