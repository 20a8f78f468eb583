"""`meta_train@2`: cheap families whose members differ as the runs that people make do."""
