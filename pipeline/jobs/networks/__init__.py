"""The networks that the built-in jobs run. Every module but `probes` imports torch."""
