site_name: brain.patterns
site_description: Compose LLM agent patterns in plain Python.

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

nav:
  - Home: index.md
  - Guide:
      - guide/tutorial.md
      - guide/agents.md
      - guide/composing.md
      - guide/values.md
      - guide/better-answers.md
      - guide/documents.md
      - guide/running.md
      - guide/people.md
      - guide/mistakes.md
      - guide/own-patterns.md
      - guide/looking.md
      - guide/changing.md
      - guide/measuring.md
  - Recipes:
      - recipes/chat-service.md
      - recipes/typed-pipeline.md
      - recipes/dataframe.md
      - recipes/chat-over-documents.md
      - recipes/long-running-agent.md
      - recipes/combinator.md
      - recipes/caches.md
  - langgraph.md
  - pydantic-ai-and-dspy.md
  - Patterns:
      - choosing.md
      - patterns.md
      - code-agent.md
      - refining.md
      - safeguards.md
      - teams.md
      - workflow.md
      - values.md
      - attachments.md
      - changing.md
      - custom.md
  - Connecting:
      - models.md
      - local-model.md
      - tools.md
      - mcp.md
      - documents.md
      - answering.md
      - memory.md
      - parsing.md
  - Running:
      - running.md
      - hooks.md
      - durable.md
      - long-running.md
      - chat.md
      - serving.md
      - command.md
  - Seeing and measuring:
      - results.md
      - notebooks.md
      - watching.md
      - testing.md
      - evals.md
      - tuning.md
  - Looking up:
      - reference.md
      - architecture.md
      - security.md
      - limits.md
      - performance.md

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [scripts/fence_doctests.py]
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            members_order: source
            filters: ["!^_"]
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false

validation:
  omitted_files: warn
  anchors: warn
