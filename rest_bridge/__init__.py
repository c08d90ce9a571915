"""JSON over HTTP in front of the gRPC scorer. It holds no model, and is one of its clients."""
