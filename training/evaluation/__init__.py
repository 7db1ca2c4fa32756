"""Accuracy measurement and threshold selection."""
