"""Bytes to and from the service."""
