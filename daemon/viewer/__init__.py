"""The view of a rig's images, matches and status: as a web page, and as a video."""
