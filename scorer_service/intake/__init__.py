"""What keeps a request cheap to take in. The bridge and the service share it."""
