"""One batch at a time. For embed a batch can be the whole input, which `infer` sorts by length."""

import orjson

from benchmarks.peers.steps import process, read_lines

if __name__ == "__main__":
    process(map(orjson.loads, read_lines()))
