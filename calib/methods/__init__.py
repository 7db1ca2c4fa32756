"""Calibration from scene content, point correspondences or a checkerboard."""
