"""A request that gets an error for an answer."""

import msgspec


class Refusal(Exception):
    """Its body is in OpenAI's form, on every route."""

    def __init__(self, status: int, message: str) -> None:
        self.status, self.message = status, message

    @property
    def body(self) -> bytes:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        code = {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(self.status)
        error = {"message": self.message, "type": kind, "param": None, "code": code}
        return msgspec.json.encode({"error": error})
