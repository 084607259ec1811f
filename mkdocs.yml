site_name: gapless
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false # it would come from another site
exclude_docs: results/
nav:
  - index.md
  - Jobs: [freeze.md, generation.md, fine-tuning.md, compression.md, ragged.md, autobatch.md, potentials.md]
  - benchmarks.md
  - Reference: [accelerate.md, transformers.md, commands.md, loading.md, ops.md, sparse.md, sparse-files.md,
                equivariant.md, gpu.md, moving.md, limits.md, api.md]
  - Inside: [architecture.md, extending.md, kernels.md]
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            merge_init_into_class: true
            separate_signature: true
            docstring_options: {warnings: false}
