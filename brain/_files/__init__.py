"""What several packages need for files: safe database connections, and reading text."""
