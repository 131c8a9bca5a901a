site_name: tilewise
site_description: Compile unchanged NumPy code to fused native code that runs within a memory budget.
site_dir: build/site
# So that the links of the built pages work from disk, without a server.
use_directory_urls: false

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: mkdocs
  color_mode: auto
  navigation_depth: 3

nav:
  - Start:
      - Overview: index.md
      - tutorial.md
      - limits.md
  - Guides:
      - chemistry.md
      - all-pairs.md
      - pytorch.md
      - gradients.md
      - libraries.md
      - files.md
      - clusters.md
      - export.md
  - Look-up:
      - reference.md
      - explain.md
      - tracing.md
      - functions.md
      - numerics.md
      - runtime.md
      - benchmarks.md
  - Inside:
      - architecture.md
      - toolkits.md
