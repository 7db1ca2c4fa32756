"""Data sets, augmentation and synthetic ground truth."""
