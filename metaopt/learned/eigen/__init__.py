"""The first shipped rule. Its numbers are frozen."""
