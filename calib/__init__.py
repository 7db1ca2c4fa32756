"""Finding, checking and tracking the alignment of a rig."""
