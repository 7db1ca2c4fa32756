"""A simulated rig with exact ground truth."""
