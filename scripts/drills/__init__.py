"""The implementation of `scripts/drill`."""
