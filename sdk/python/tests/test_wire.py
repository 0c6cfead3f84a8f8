"""What a sound daemon of today doesn't send, from a server on loopback that sends what it is told to."""

import base64
import io
import json
import ssl
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import trustme

import forkd

EXIT = {"type": "exit", "exit": {"exit_code": 0, "timed_out": False, "new": 1}}


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, body = server.replies.pop(0)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.replies, server.address = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def lines(*events):
    return 200, b"".join(json.dumps(event).encode() + b"\n" for event in events)


def stdout(data):
    return {"type": "stdout", "data": base64.b64encode(data).decode(), "new": 1}


@pytest.fixture
def fake(api, server):
    server.replies.append(lines({"id": "a", "new": 1}))
    with api.Controller(server.address, "token") as controller:
        yield api.Sandbox.connect("a", controller=controller)


def test_unknown_fields_and_events_are_skipped(fake, server):
    server.replies += [lines({"type": "new", "data": "?", "error": 1, "exit": 1}, stdout(b"a"), EXIT)] * 2
    assert fake.commands.run("x") == forkd.CommandResult("a", "", 0)
    assert list(fake.commands.attach(1).output()) == [forkd.Chunk("stdout", b"a")]


def test_a_stream_that_fails(fake, server):
    server.replies += [lines(stdout(b"a")), lines({"type": "error", "error": {"error": "why", "code": "new"}})]
    with pytest.raises(forkd.UnreachableError, match="broke off"):
        fake.commands.run("x")
    with pytest.raises(forkd.ControllerError, match=r"why \(new\)"):
        fake.eval("x")


@pytest.mark.parametrize("status", [200, 502])
def test_another_kind_of_server(fake, server, status):
    server.replies.append((status, b"<html>"))
    with pytest.raises(forkd.ControllerError, match=f"answered {status}, and not as a forkd daemon does"):
        fake.info()


def test_a_result_is_bounded_and_a_callback_is_not(fake, server):
    server.replies.append(lines(*[stdout(bytes(1 << 16))] * 129, EXIT))
    seen = []
    result = fake.commands.run("x", on_stdout=seen.append)
    assert (len(result.stdout), result.truncated, len("".join(seen))) == (128 << 16, True, 129 << 16)


def tar_of(members):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return 200, archive.getvalue()


def bundle_of(*entries):
    encoded = [{"mode": 0o644, **entry, "path": base64.b64encode(entry["path"].encode()).decode()} for entry in entries]
    return tar_of({"up": b"..", "manifest.json": json.dumps({"changes": {}, "entries": encoded}).encode()})


@pytest.mark.parametrize("name", ["../file", "{outside}/file", "link/file"])
def test_a_download_stays_in_its_folder(fake, server, tmp_path, name):
    (tmp_path / "file").write_text("mine")
    (tmp_path / "in").mkdir()
    (tmp_path / "in/link").symlink_to("..")
    server.replies += [lines({"type": "dir"}), tar_of({name.format(outside=tmp_path): b""})]
    with pytest.raises(forkd.ForkdError, match="the sandbox sent the name"):
        fake.files.download("/repo", tmp_path / "in")
    assert (tmp_path / "file").read_text() == "mine"


def test_a_bad_bundle_changes_nothing_outside(fake, server, tmp_path):
    (tmp_path / "file").write_text("mine")
    link, file = {"state": "link:0", "member": "up"}, {"state": "file:0", "member": "up"}
    for reply, expected in [
        (bundle_of({"path": "../file", "state": "absent"}), "not within"),
        (bundle_of({"path": f"{tmp_path}/file", **file}), "not within"),
        (bundle_of({"path": "a", **file}, {"path": "b", "state": "file:0", "member": "missing"}), "lacks 'missing'"),
        (tar_of({"up": b".."}), "lacks 'manifest.json'"),
        (bundle_of({"path": "link", **link}, {"path": "link/file", **file}), "File exists"),
    ]:
        server.replies += [lines({"type": "dir"}), reply]
        with pytest.raises((forkd.ForkdError, FileExistsError), match=expected):
            fake.apply_changes("/repo", tmp_path / "in", force=True, outside_links=True)
    assert (tmp_path / "file").read_text() == "mine"
    assert [path.name for path in (tmp_path / "in").iterdir()] == ["link"]


def test_a_download_keeps_a_private_file_private(fake, server, tmp_path):
    (tmp_path / "file").touch(0o600)
    server.replies += [lines({"type": "file", "mode": 0o644}), (200, b"new")]
    fake.files.download("/file", tmp_path / "file")
    assert ((tmp_path / "file").read_text(), (tmp_path / "file").stat().st_mode & 0o777) == ("new", 0o600)


def test_tls(api, tmp_path, monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"got": self.headers["Authorization"]}).encode())

    def call(**options):
        threading.Thread(target=server.handle_request).start()
        with api.Controller(f"https://127.0.0.1:{server.server_port}", "token", **options) as controller:
            return controller.version()

    authority, context, ca_file = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), tmp_path / "ca.pem"
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(ca_file)
    monkeypatch.delenv("FORKD_CA_FILE", raising=False)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        with pytest.raises(forkd.UnreachableError, match="CERTIFICATE_VERIFY_FAILED"):
            call()
        assert call(ca_file=ca_file) == {"got": "Bearer token"}
        monkeypatch.setenv("FORKD_CA_FILE", str(ca_file))
        assert call() == {"got": "Bearer token"}
    with pytest.raises(forkd.UnreachableError, match="read the CA file .*missing"):
        api.Controller("https://127.0.0.1", "token", ca_file=tmp_path / "missing")
