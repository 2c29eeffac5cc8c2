"""The `prompt` job: asks a server with OpenAI's chat API about each record."""
