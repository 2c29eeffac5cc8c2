"""The infer stage. Its workers are called consumers, as each asks for as many items as it wants."""
