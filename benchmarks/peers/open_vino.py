"""OpenVINO in float32, or at its default precision, which is bfloat16 where the CPU has it."""

import threading

from benchmarks.peers import exported
from benchmarks.peers.sorted_lanes import embed_all
from benchmarks.peers.steps import run


def load():
    import openvino

    settings = {"PERFORMANCE_HINT": "THROUGHPUT", "NUM_STREAMS": run.lanes}
    if run.contender == "openvino-float32":
        settings["INFERENCE_PRECISION_HINT"] = "f32"
    compiled = openvino.Core().compile_model(f"{run.converted}/model.xml", "CPU", settings)
    lane = threading.local()

    def model(inputs):
        if not hasattr(lane, "request"):
            lane.request = compiled.create_infer_request()
        return lane.request.infer(inputs, share_inputs=True, share_outputs=True)[0]

    return model


if __name__ == "__main__":
    exported.silence_telemetry()
    embed_all(load)
