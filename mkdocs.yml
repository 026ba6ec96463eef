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
      - guide/background.md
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
      - recipes/scans.md
      - recipes/reranking.md
      - recipes/tuning.md
      - recipes/long-running-agent.md
      - recipes/coding-agent.md
      - recipes/other-libraries.md
      - recipes/combinator.md
      - recipes/caches.md
      - recipes/celery.md
  - langgraph.md
  - pydantic-ai-and-dspy.md
  - Reference:
      - Patterns:
          - reference/choosing.md
          - reference/patterns.md
          - reference/refining.md
          - reference/safeguards.md
          - reference/teams.md
          - reference/workflow.md
          - reference/code-agent.md
      - Values:
          - reference/values.md
          - reference/attachments.md
          - reference/parsing.md
      - Your own patterns:
          - reference/custom.md
          - reference/changing.md
      - Models and tools:
          - reference/models.md
          - reference/clouds.md
          - reference/local-model.md
          - reference/tools.md
          - reference/folder.md
          - reference/mcp.md
      - Documents and chat:
          - reference/documents.md
          - reference/answering.md
          - reference/memory.md
      - Running:
          - reference/running.md
          - reference/hooks.md
          - reference/durable.md
          - reference/background.md
          - reference/long-running.md
          - reference/serving.md
          - reference/inbox.md
          - reference/command.md
      - Seeing and measuring:
          - reference/results.md
          - reference/notebooks.md
          - reference/watching.md
          - reference/testing.md
          - reference/batches.md
          - reference/tables.md
          - reference/evals.md
          - reference/tuning.md
      - The whole:
          - reference/names.md
          - reference/security.md
          - reference/limits.md
          - reference/performance.md
  - Contributing:
      - contributing/architecture.md
      - contributing/testing.md
      - contributing/benchmarks.md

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

hooks:
  - scripts/fill_names.py

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [scripts/fence_doctests.py, scripts/declared_signatures.py]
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
