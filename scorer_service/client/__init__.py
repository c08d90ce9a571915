"""The one gRPC client, for the bridge and the commands. It loads no model."""
