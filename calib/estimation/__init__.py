"""Searching for and fitting the geometry of a rig."""
