"""The images that tasks bring: their build contexts, the builders, and the record of what we fetched."""
