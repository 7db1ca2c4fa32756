# Add it to compose.yaml with a second -f. It needs the NVIDIA Container Toolkit.
services:
  crossband:
    build:
      args:
        TORCH: cu130
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}
