name: vision
channels: [conda-forge]
dependencies:
  - python=3.11
  - pip
  # PyPI's torch brings CUDA along, so this file suits nodes with GPUs and without.
  - pip:
      - accelerate==1.16.0
      - timm==1.0.32
      - torch==2.16.0
      - torchvision==0.29.2
