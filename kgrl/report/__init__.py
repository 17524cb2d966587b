"""Output formatting: terminal, notebook, Markdown, exports, plots and the review page."""
