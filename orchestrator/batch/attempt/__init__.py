"""One try at one task, from a job to its record. It knows nothing of the ledger or of other lanes."""
