"""Rows and questions, from the files and frames that users have."""
