"""Every shortcut for XLA's CPU back end, each beside the plain code that it must equal."""
