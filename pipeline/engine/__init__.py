"""The supervisor: it starts workers, hands out chunks, replays and sizes."""
