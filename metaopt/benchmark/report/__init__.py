"""Shows a benchmark's results as tables, plots and files."""
