"""Workspaces: a folder here, and its snapshots on the service."""
