# Gives the worker this machine's GPUs. It needs the NVIDIA Container Toolkit, and a driver from 580 on.
#
#   docker compose -f docker-compose.yml -f deploy/compose/gpu.yml up --detach --build
services:
  worker:
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
