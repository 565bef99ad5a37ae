"""The parts of upstream's server runner that its benchmark drivers use, for a server in a sandbox."""
