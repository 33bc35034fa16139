"""Inputs and history on a real S3 server on loopback, behind a proxy that makes it fail."""

import http.client
import os
import shutil
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import xarray as xr
from tenacity import wait_none

import esmdriver
from esmdriver import InputError, RunError, files
from helpers import assert_same, case, dataset, days, free_port, stream, wait_for


class Proxy(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if status := self.server.fault(self.command, self.path):
            return self.send_error(status)
        backend = http.client.HTTPConnection("127.0.0.1", self.server.backend)
        backend.request(
            self.command, self.path, body, {key: value for key, value in self.headers.items() if key != "Expect"}
        )
        reply = backend.getresponse()
        content = reply.read()
        self.send_response_only(reply.status)
        for key, value in reply.getheaders():
            if key.lower() not in ("transfer-encoding", "content-length"):
                self.send_header(key, value)
        self.send_header(
            "Content-Length", reply.getheader("Content-Length", "0") if self.command == "HEAD" else len(content)
        )
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = relay
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass


@pytest.fixture
def s3(monkeypatch):
    s3fs = pytest.importorskip("s3fs")
    if not shutil.which("rclone"):
        pytest.skip("needs rclone, as the S3 server")
    Path("s3/bucket").mkdir(parents=True)
    port = free_port()
    serve = ["rclone", "serve", "s3", "s3", f"--addr=127.0.0.1:{port}", "--config="]
    with (
        subprocess.Popen(serve, env={"PATH": os.environ["PATH"]}) as backend,
        ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy,
    ):
        proxy.backend, proxy.fault = port, lambda method, path: None
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        settings = {
            "ENDPOINT_URL": f"http://127.0.0.1:{proxy.server_port}",
            "ACCESS_KEY_ID": "test",
            "SECRET_ACCESS_KEY": "test",
        }
        for key, value in (
            settings | {"EC2_METADATA_DISABLED": "true", "DEFAULT_REGION": "us-east-1", "MAX_ATTEMPTS": "1"}
        ).items():
            monkeypatch.setenv(f"AWS_{key}", value)
        # rclone answers a ranged read with the whole object's checksum.
        monkeypatch.setenv("AWS_RESPONSE_CHECKSUM_VALIDATION", "when_required")
        monkeypatch.setattr(files, "BACKOFF", wait_none())
        s3fs.S3FileSystem.clear_instance_cache()
        try:
            wait_for(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0)
            yield proxy
        finally:
            backend.kill()
            proxy.shutdown()


def test_forcing_from_and_history_to_a_store_that_fails(s3):
    data = dataset(days(30), ws10=[3, 9] * 15, t2m=[285] * 30)
    for k in (0, 15):
        data[["ws10"]].isel(time=slice(k, k + 15)).to_netcdf(f"s3/bucket/wind-{k}.nc")
    data[["t2m"]].to_zarr("s3/bucket/air.zarr", zarr_format=2)

    def namelist(root, directory, **place):
        history = {"out": stream("thetao", every="3d", statistics=["mean"], **place)}
        source = {"path": [f"{root}/wind-*.nc", f"{root}/air.zarr"]}
        return case(
            {"type": "slab", "grid": "hpx8"},
            source,
            directory,
            "20d",
            22,
            history=history,
            restart={"every": "4d"},
            compute={"device": "cpu"},
        )

    esmdriver.run(namelist("s3/bucket", "whole"))
    remote = namelist("s3://bucket", "run", path="s3://bucket/out.zarr")
    failed = set()
    s3.fault = lambda method, path: (
        500
        if ("thetao/c/1" in path or "t2m/0" in path) and (method, path) not in failed and not failed.add((method, path))
        else None
    )
    esmdriver.run(remote, ["run.length=7d"])
    assert {"GET", "PUT"} <= {method for method, _ in failed}
    s3.fault = lambda method, path: 403 if method == "PUT" and "thetao/c/4" in path else None
    with pytest.raises(RunError, match=r"Writing history failed.*last good restart is of 2001-01-13"):
        esmdriver.run(remote)
    s3.fault = lambda method, path: 403 if "t2m/0" in path else None
    with pytest.raises(InputError, match="Cannot read s3://bucket/air"):
        esmdriver.run(remote)
    s3.fault = lambda method, path: None
    esmdriver.run(remote, ["compute.processes=2"])
    assert_same("whole", "run")
    assert xr.open_zarr("s3/bucket/out.zarr").complete_until == "2001-01-21"
