"""Fuzzes what the host reads from a sandbox: frames, messages, reports and returned files.

python benchmarks/fuzz.py -max_total_time=60      (needs atheris; takes libFuzzer's flags)

Anything but a WireError is a finding, and so is a change outside the destination.
"""

import contextlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["pytest_sandbox"]):
    from pytest_sandbox.filesystem.snapshot import TreeSnapshot
    from pytest_sandbox.protocol import framing
    from pytest_sandbox.protocol.to_host import Change, FileData, FromAgent, FromWorker, ReportData
    from pytest_sandbox.runner.node import decode
    from pytest_sandbox.workspace.download.receiver import FileReceiver
    from pytest_sandbox.workspace.download.withheld import WithheldPaths
    from pytest_sandbox.workspace.download.writeback import WriteBack

# Imported last: if pytest is already loaded, the package puts its own import hook first.
import pytest
from _pytest.config import get_config

CONFIG = get_config()
REPORT = pytest.TestReport("a.py::b", ("a.py", 1, "b"), {}, "failed", "why", "call", [("s", "t")])
EXAMPLES = [
    framing.encode_message(Change("file", "it", "a/b"))
    + framing.encode_message(Change("removed", "it", "link/precious")),
    framing.encode_message(Change("directory", "it", "../c"))
    + framing.encode_message(Change("link", "it", "d", "link")),
    framing.encode_message(
        ReportData(CONFIG.hook.pytest_report_to_serializable(config=CONFIG, report=REPORT))
    ),
]


def run_input(base, data):
    root = base / "top"
    root.mkdir()
    (root / "link").symlink_to(base)
    framed = framing.encode_frames(framing.AGENT, data)
    for stream, sender in ((data, FromAgent), (framed, FromAgent), (framed, FromWorker)):
        before = TreeSnapshot(str(root)).signatures
        receiver = FileReceiver({"it": WriteBack(str(root), before, WithheldPaths())})
        messages = framing.MessageReader(sender)
        with contextlib.suppress(framing.WireError), framing.wrap_decode_errors():
            for _, payload in framing.FrameReader().feed_bytes(stream):
                for message in messages.feed_bytes(payload):
                    if isinstance(message, ReportData):
                        decode.deserialize_report(CONFIG, message.report, "a.py::b")
                    elif isinstance(message, Change):
                        receiver.receive_message(message)
                        receiver.receive_message(FileData(b"new"))
        receiver.commit_changes()
    shutil.rmtree(root) if root.is_dir() else root.unlink(missing_ok=True)
    assert os.listdir(base) == ["precious"] and (base / "precious").read_text() == "old"


with tempfile.TemporaryDirectory() as directory:
    base, corpus = Path(directory).resolve() / "base", Path(directory, "corpus")
    base.mkdir()
    corpus.mkdir()
    (base / "precious").write_text("old")
    for number, example in enumerate(EXAMPLES):
        (corpus / str(number)).write_bytes(example)
    limits = ["-rss_limit_mb=1024", "-timeout=5"]
    atheris.Setup([*sys.argv, *limits, str(corpus)], lambda data: run_input(base, data))
    atheris.Fuzz()
