"""What serving needs of a fitted question."""
