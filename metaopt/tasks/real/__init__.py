"""The suites `real_valid` and `real_test`: real data, in the three regimes that users train in."""
