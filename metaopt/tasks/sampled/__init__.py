"""The suite `meta_train@2` has cheap families whose members differ as real runs do."""
