"""The JSON formats, and their translation to and from the gRPC messages."""
