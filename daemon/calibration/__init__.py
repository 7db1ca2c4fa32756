"""Calibration of a configured rig: reads its sources and calls `crossband.calib`."""
