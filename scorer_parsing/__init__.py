"""Keeps a large request cheap to read. The bridge and the scorer use it; it knows neither."""
