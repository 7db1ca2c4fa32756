"""Running the networks on each device."""
