"""Tasks that stand for what users train: the real suites, the ladder and published settings."""
