"""State that lives on disk: its file, its leaves, and what a running step reads and writes."""
