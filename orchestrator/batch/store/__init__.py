"""The run folder: its ledger and manifest, and the rules for resuming."""
