"""Host and port as gRPC and URLs spell them."""


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def local_address(host: str, port: int) -> str:
    """Where this machine reaches a listener that is bound to `host`."""
    return join_address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)
