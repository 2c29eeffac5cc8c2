"""The MongoDB server in the state folder."""
