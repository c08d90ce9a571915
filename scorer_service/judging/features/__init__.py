"""What a fitted head can read. Each source gives a vector, not scores. Fits rest on its words."""
