"""One record at a time: one query, one model call and one durable write each."""

from benchmarks.peers.steps import lookup, parse_and_preprocess, read_lines, workload, write

if __name__ == "__main__":
    for line in read_lines():
        write(workload.infer(lookup(parse_and_preprocess([line]))))
