site_name: fulmen
site_description: A PyTorch training framework that runs Lightning code unchanged
site_dir: build/site
strict: true
use_directory_urls: false
hooks: [docs/site_pages.py]
exclude_docs: "*.py\n__pycache__/"
watch: [README.md, CHANGELOG.md, examples, src]
extra_css: [site.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # web fonts would come from another host
  icon:
    logo: material/lightning-bolt
  favicon: favicon.svg
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.top, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra:
  generator: false

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search:
      separator: '[\s\-.,:=()\[\]"/]+'
  - mkdocstrings:
      enable_inventory: false
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_"]
            heading_level: 2
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            line_length: 88

nav:
  - Start:
      - Overview: index.md
      - tutorial.md
  - Guides:
      - guides/fine-tune.md
      - guides/cross-validation.md
      - guides/predictions.md
      - guides/clusters.md
      - guides/configure.md
      - guides/callback.md
      - guides/slow-run.md
  - Reference:
      - trainer.md
      - callbacks.md
      - logging.md
      - saving.md
      - resume.md
      - right-numbers.md
      - runs.md
      - diagnosing.md
      - tuning.md
      - cli.md
      - fabric.md
  - Scaling up:
      - distributed.md
      - large-models.md
      - compiling.md
      - long-runs.md
      - gpu.md
      - tpu.md
      - performance.md
  - Coming from Lightning:
      - migrating.md
      - packages.md
      - differences.md
      - small-differences.md
  - Look up:
      - API reference:
          - api.md
          - api/trainer.md
          - api/module.md
          - api/fabric.md
          - api/callbacks.md
          - api/loggers.md
          - api/strategies.md
          - api/plugins.md
          - api/tools.md
          - api/utilities.md
      - checkpoint-files.md
      - formats.md
      - changelog.md
  - Develop:
      - architecture.md
      - contributing.md
not_in_nav: examples/*
