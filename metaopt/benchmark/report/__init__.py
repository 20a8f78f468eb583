"""A benchmark's results as tables, plots and files."""
