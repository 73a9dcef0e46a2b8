"""A minimal Debug Adapter Protocol client that stops at one breakpoint."""

import json
import queue
import socket
import subprocess
import sys
import threading

TIMEOUT_SECONDS = 60


class Session:
    """One debugged process. Its events are put on `events` as (session, name, body)."""

    def __init__(self, reader, writer, events):
        self._writer, self._events, self._number = writer, events, 0
        self._responses = queue.Queue()
        threading.Thread(target=self._read_messages, args=[reader], daemon=True).start()

    def _read_messages(self, reader):
        while header := reader.readline():
            reader.readline()
            message = json.loads(reader.read(int(header.split(b":")[1])))
            if message["type"] == "event":
                self._events.put((self, message["event"], message.get("body")))
            else:
                self._responses.put(message)

    def send(self, command, **arguments):
        self._number += 1
        request = {"seq": self._number, "type": "request", "command": command}
        body = json.dumps(request | {"arguments": arguments}).encode()
        self._writer.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        self._writer.flush()

    def request_response(self, command, **arguments):
        self.send(command, **arguments)
        while (response := self._responses.get(timeout=TIMEOUT_SECONDS))["command"] != command:
            pass
        assert response["success"], response
        return response.get("body")


def run_in_debugger(project, file, line, expression):
    """Debug the project's pytest, and return (output, exit status, stops).

    Each stop is (file, line, value of `expression`).
    """
    events, output, stops = queue.Queue(), "", []
    command = [sys.executable, "-m", "debugpy.adapter"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=project.env
    ) as adapter:
        try:
            first = Session(adapter.stdout, adapter.stdin, events)
            first.request_response("initialize", adapterID="debugpy")
            launch_options = {
                "cwd": str(project.path),
                "console": "internalConsole",
                "subProcess": True,
            }
            first.send(
                "launch", module="pytest", args=project.build_command()[3:], **launch_options
            )
            while True:
                session, event, body = events.get(timeout=TIMEOUT_SECONDS)
                if event == "initialized":
                    source = {"path": str(project.path / file)}
                    session.request_response(
                        "setBreakpoints", source=source, breakpoints=[{"line": line}]
                    )
                    session.request_response("configurationDone")
                elif event == "debugpyAttach":
                    connection = socket.create_connection(
                        (body["connect"]["host"], body["connect"]["port"])
                    )
                    child = Session(connection.makefile("rb"), connection.makefile("wb"), events)
                    child.request_response("initialize", adapterID="debugpy")
                    child.send("attach", **body)
                elif event == "stopped":
                    frame = session.request_response("stackTrace", threadId=body["threadId"])[
                        "stackFrames"
                    ][0]
                    value = session.request_response(
                        "evaluate", expression=expression, frameId=frame["id"]
                    )
                    stops.append((frame["source"]["path"], frame["line"], value["result"]))
                    session.request_response("continue", threadId=body["threadId"])
                elif event == "output":
                    output += body["output"]
                elif event == "exited" and session is first:
                    return output, body["exitCode"], stops
        finally:
            adapter.kill()
