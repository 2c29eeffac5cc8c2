"""What Linux provides: processes, shared memory, locks and limits."""
