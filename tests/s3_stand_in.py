"""moto's S3 on loopback, in a process of its own. It counts what it serves, and fails when it is told to.

The tests and benchmarks/shards.py share it.
"""

import logging
import multiprocessing
import os
import time
from contextlib import contextmanager

BUCKET = "photos"


def _serve(port, served, failures, delay):
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    moto = DomainDispatcherApplication(create_backend_app)

    def application(request, respond):
        if request["REQUEST_METHOD"] != "GET" or request["QUERY_STRING"]:
            return moto(request, respond)
        with failures.get_lock():
            fails = failures.value > 0
            failures.value -= fails
        if fails:  # a success with too few bytes, which no layer below viewmill's tries again
            respond("206 Partial Content", [("Content-Length", "0")])
            return []
        body = b"".join(moto(request, respond))
        time.sleep(delay.value * len(body))
        with served.get_lock():
            served.value += len(body)
        return [body]

    server = make_server("127.0.0.1", 0, application, threaded=True)
    port.put(server.server_port)
    server.serve_forever()


class StandIn:
    def __init__(self, context):
        self.served = context.Value("q")  # bytes of objects
        self.failures = context.Value("q")  # reads that are still to fail
        self.delay = context.Value("d")  # seconds for each byte

    def upload(self, path, key):
        import fsspec

        store = fsspec.filesystem("s3")
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            if file.is_file():
                name = f"/{file.relative_to(path)}" if path.is_dir() else ""
                store.pipe_file(f"{BUCKET}/{key}{name}", file.read_bytes())
        return f"s3://{BUCKET}/{key}"


@contextmanager
def s3_stand_in():
    """The settings outlive the server, so that a late download cannot turn to another address."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID="dummy",
        AWS_SECRET_ACCESS_KEY="dummy",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        no_proxy="127.0.0.1",
    )
    context = multiprocessing.get_context("spawn")
    stand_in = StandIn(context)
    port = context.Queue()
    server = context.Process(target=_serve, args=(port, stand_in.served, stand_in.failures, stand_in.delay))
    server.start()
    try:
        endpoint = f"http://127.0.0.1:{port.get(timeout=120)}"
        os.environ.update(AWS_ENDPOINT_URL=endpoint, FSSPEC_S3_ENDPOINT_URL=endpoint)  # for child processes too
        import fsspec

        fsspec.config.conf["s3"] = {"endpoint_url": endpoint}
        fsspec.filesystem("s3").mkdir(BUCKET)
        yield stand_in
    finally:
        server.kill()
        server.join()
