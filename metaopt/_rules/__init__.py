"""What optimizers are built from, hand-designed and learned alike."""
