"""Recorded sources: image files, videos and bags."""
