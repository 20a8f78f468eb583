"""The suites `meta_train@2` and `@3` have cheap families whose members differ as real runs do."""
