"""Calls: a client asks the gateway over HTTP, and the desk puts the records into a feed."""
