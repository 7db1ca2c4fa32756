"""From a pair of images to matches, with no I/O."""
