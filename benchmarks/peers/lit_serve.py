"""LitServe with dynamic batching, on the port that is its argument."""

import sys

import litserve

from benchmarks.peers import served


class Served(litserve.LitAPI):
    def setup(self, device):
        self.model = served.load()

    def decode_request(self, request):
        return request["records"][0]["text"]

    def predict(self, texts):
        return self.model(texts)

    def encode_response(self, result):
        return {"results": [{"result": result}]}


if __name__ == "__main__":
    api = Served(
        max_batch_size=served.BATCH, batch_timeout=served.WAIT_SECONDS, api_path="/v1/call"
    )
    server = litserve.LitServer(api, accelerator="cpu", workers_per_device=served.WORKERS)
    where = {"host": "127.0.0.1", "port": int(sys.argv[1])}
    server.run(**where, num_api_servers=1, generate_client_file=False, access_log=False)
