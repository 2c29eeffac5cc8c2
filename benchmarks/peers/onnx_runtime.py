"""ONNX Runtime in float32, with or without its transformer optimizer's fused kernels."""

from benchmarks.peers import exported
from benchmarks.peers.sorted_lanes import embed_all
from benchmarks.peers.steps import CORES, run


def load():
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = max(1, CORES // run.lanes)
    file = f"{run.converted}/fused.onnx" if run.fused else exported.download()
    session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)[0]


if __name__ == "__main__":
    exported.silence_telemetry()
    embed_all(load)
