"""What meta-training and benchmarking share: the inner step, the mesh and its data."""
