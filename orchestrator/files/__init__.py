"""Files that a sandbox may have written: bounded walks, archives, digests, locks and durable writes."""
