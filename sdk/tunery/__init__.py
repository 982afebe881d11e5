"""Tunery from Python. Code that runs inside a job uses `tunery.job`."""
