"""Drawing patterns and results. This package knows only plain data, and runs nothing.

A pattern is drawn as a `diagram`, which `diagram_text` writes as Mermaid or DOT, and `boxes` as
HTML. A result is drawn by `html`, with its rows from `outline` and its texts from `panels`.
`markup` escapes text for every HTML view, those of `brain.evals` included.
"""
