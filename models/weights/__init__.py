"""Shipped checkpoints; docs/models.md is their card."""
