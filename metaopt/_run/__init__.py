"""What meta-training and benchmarking share: the inner step, and the devices that run it."""
