"""The service: configuration, the frame loop, publishing, metrics and health."""
