site_name: feint
site_description: Adversarial attacks, robustness evaluation, certification and adversarial training for PyTorch image classifiers
site_dir: build/site
use_directory_urls: false  # the built pages also open from disk
strict: true
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
not_in_nav: CREDITS.md
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, src]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # no request to a font server
  features: [content.code.copy, navigation.sections, navigation.footer]

extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list
            heading_level: 3
            line_length: 100
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - Home: README.md
  - Using feint:
      - Guide: guide.md
      - Audits: audit.md
      - Training: training.md
      - Models: models.md
      - Data: data.md
      - Scale: scale.md
      - Moving to feint: moving.md
      - Examples: examples.md
  - Extending feint:
      - Tutorial: tutorial.md
      - Extension points: extending.md
  - Reference:
      - Promises and options: reference.md
      - API: api.md
      - File formats: formats.md
      - Methods: methods.md
      - Papers: papers.md
      - Benchmarks: benchmarks.md
      - Changelog: CHANGELOG.md
  - Development:
      - Architecture: architecture.md
      - Contributing: CONTRIBUTING.md
