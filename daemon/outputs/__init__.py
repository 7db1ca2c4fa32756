"""Destinations of matches: sockets, files and videos."""
