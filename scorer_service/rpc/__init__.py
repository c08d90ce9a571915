"""The gRPC server: messages to requests, answers to messages, and reasons to codes."""
