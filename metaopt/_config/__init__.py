"""Settings files and SPECs."""
