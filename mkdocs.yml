site_name: metaopt
site_description: Meta-train learned optimizers in JAX, and benchmark them fairly
site_dir: build/site
use_directory_urls: false  # so that the built pages also open from disk

nav:
  - Home: index.md
  - Guides:
      - Use the shipped optimizer: pretrained.md
      - Use it in PyTorch: pytorch.md
      - Benchmark my optimizer: benchmarking.md
      - Meta-train for my model: tutorial.md
      - Invent an architecture or estimator: extending.md
  - Look-up:
      - Concepts: concepts.md
      - Meta-training: training.md
      - Estimators: estimators.md
      - Tasks: tasks.md
      - Data files: data_files.md
      - Real tasks: real_tasks.md
      - Learned optimizers: learned.md
      - Hand-designed optimizers: optimizers.md
      - Layouts: layout.md
      - AlgoPerf: algoperf.md
      - Stored formats: formats.md
  - Measurements:
      - Leaderboards: leaderboard.md
      - Recipes: recipes.md
      - Performance: performance.md
      - Accelerators: accelerators.md
  - API:
      - metaopt: api/metaopt.md
      - base: api/base.md
      - layout: api/layout.md
      - learned: api/learned.md
      - baselines: api/baselines.md
      - tasks: api/tasks.md
      - outer_train: api/outer_train.md
      - estimators: api/estimators.md
      - benchmark: api/benchmark.md
      - torch, algoperf: api/bridges.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false  # the site loads nothing from elsewhere
  navigation_depth: 3
extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight: {noclasses: true, pygments_style: default}
  - pymdownx.magiclink
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

hooks: [scripts/link_repository.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            # Settings take **values, and dataclasses inherit fields: neither is in a signature.
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            docstring_section_style: list
            filters: public
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_labels: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            line_length: 80
