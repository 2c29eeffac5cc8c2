"""The state folder: the ledger, the spool and who is running."""
