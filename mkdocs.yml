site_name: plefka
site_description: Mean-field inference and learning in Boltzmann machines, in JAX
site_dir: build/manual
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - pymdownx.arithmatex: {generic: true}
  - toc: {permalink: true, toc_depth: 3}

hooks: [docs/typeset.py]
exclude_docs: |
  *.py
  __pycache__

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_toc_entry: false
            show_bases: false
            show_source: false
            separate_signature: true
            merge_init_into_class: true
            inherited_members: true
            filters: ["!^_", "^__call__$"]

nav:
  - index.md
  - tutorial.md
  - Using it:
      - solving.md
      - models.md
      - regression.md
      - graphs.md
      - crf.md
      - hard.md
      - landscapes.md
      - families.md
      - fitting.md
      - checking.md
      - networks.md
      - contacts.md
      - learning.md
      - directed.md
      - batching.md
      - files.md
      - saving.md
  - Coming from:
      - from/isingfit.md
      - from/coniii.md
      - from/pgmax.md
      - from/plmdca.md
  - Evidence:
      - theory.md
      - papers.md
      - benchmarks.md
  - Reference:
      - api.md
      - architecture.md
