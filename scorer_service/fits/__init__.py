"""What serving needs of a classifier: its type, its files, and the live registry."""
