"""Drawing plain data: results and diagrams as HTML, Mermaid and DOT."""
