"""The `train` task: one loop for every recipe."""
