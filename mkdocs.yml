# The pages and the navigation come from the README's table, by way of tools/docs_site.py.
site_name: sgg
strict: true
hooks: [tools/docs_site.py]

theme:
  name: material
  font: false  # or the pages would load them from Google
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

validation:
  absolute_links: warn
  anchors: warn
  unrecognized_links: warn
