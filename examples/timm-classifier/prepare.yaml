name: unpack-pets
experiment: pets
command: python prepare.py --archive ${{inputs.archive}} --out ${{outputs.images}}
environment: environment.yml
inputs:
  archive: data/images.tar.gz
outputs: [images]
compute: {gpus_per_node: 0}
