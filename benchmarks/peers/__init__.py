"""The same work written for other tools, one script each. The harness starts them."""
