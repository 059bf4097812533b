site_name: sklearn-caat
site_description: Reusable embeddings of irregular, multimodal health records, for scikit-learn

theme:
  name: readthedocs

nav:
  - Quick start: index.md
  - Data:
      - data.md
      - files.md
      - exports.md
      - datasets.md
  - Tasks:
      - Classification, regression and survival: predictors.md
      - early-warning.md
      - subgroups.md
      - reuse.md
      - cli.md
  - Evaluation and custom models:
      - evaluation.md
      - inspection.md
      - pipelines.md
      - baselines.md
  - Method and evidence:
      - results.md
      - performance.md
      - limits.md
      - method.md
      - paper.md
  - api.md
  - contributing.md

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
            docstring_style: numpy
            docstring_options:
              warn_missing_types: false
            docstring_section_style: list
            heading_level: 3
            inherited_members: true
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
