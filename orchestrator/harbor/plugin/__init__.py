"""The classes that Harbor loads. They turn its types into ours, and hold no other logic."""
