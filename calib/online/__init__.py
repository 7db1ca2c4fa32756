"""Monitoring and correcting the calibration of a running rig."""
