"""Helpers that know nothing of optimizers or tasks."""
