# Gives each scorer of compose.yaml a GPU. With one card, set SECOND_GPU=0. See docs/deployment.md.
services:
  scorer-1:
    build: &build
      args: {EXTRA: cuda}
    environment: &environment
      SCORER_DEVICE: cuda  # So that a missing GPU is an error, and not a slow server.
      SCORER_CACHE_BYTES: ${SCORER_CACHE_BYTES:-}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["${FIRST_GPU:-0}"], capabilities: [gpu]}]
  scorer-2:
    build: *build
    environment: *environment
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["${SECOND_GPU:-1}"], capabilities: [gpu]}]
