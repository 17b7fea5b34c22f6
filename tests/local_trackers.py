"""Trackers on this machine, and what each has of a run: {name: [(step, value), ...]}."""

import gzip
import json
import os
import socket
import subprocess
import sys
import threading
from collections import defaultdict
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false", "WANDB_MODE": "offline"}
QUIET |= {"MLFLOW_MODEL_CATALOG_URI": ""}  # which its server would fetch


@contextmanager
def mlflow_server(folder):
    """What `mlflow server` would start. Yields its address at once: requests wait until it is up."""
    stores = {"FILE_STORE": f"sqlite:///{folder}/mlflow.db", "ARTIFACT_ROOT": f"{folder}/artifacts"}
    environment = os.environ | {f"_MLFLOW_SERVER_{name}": place for name, place in stores.items()}
    with socket.create_server(("127.0.0.1", 0)) as port:
        command = [sys.executable, "-m", "uvicorn", f"--fd={port.fileno()}", "mlflow.server.fastapi_app:app"]
        server = subprocess.Popen(command, cwd=folder, env=environment, pass_fds=[port.fileno()])
        address = f"http://127.0.0.1:{port.getsockname()[1]}"
    try:
        yield address
    finally:
        server.kill()
        server.wait()


@contextmanager
def wandb_server():
    """A stand-in that answers what the client asks. Yields its address, and each run's rows as JSON."""
    runs, project = {}, {"id": "p", "name": "megarl", "entity": {"id": "e", "name": "me"}}

    def answer(operation, name):
        if operation == "UpsertBucket":
            runs.setdefault(name, [])
            return {"upsertBucket": {"bucket": {"id": "b", "name": name, "project": project}}}
        if operation == "RunResumeStatus" and (rows := runs.get(name)):
            state = {"historyLineCount": len(rows), "historyTail": json.dumps(rows[-1:])}
            state |= {
                "summaryMetrics": rows[-1],
                "eventsTail": "[]",
                "config": "{}",
                "wandbConfig": '{"t": 1}',
            }
            return {"model": project | {"bucket": state | {"logLineCount": 0, "eventsLineCount": 0}}}
        return {"viewer": {"id": "u", "entity": "me"}, "createRunFiles": {"files": []}}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body, data = self.rfile.read(int(self.headers["Content-Length"])), {}
            request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] else body)
            if history := request.get("files", {}).get("wandb-history.jsonl"):
                runs[self.path.split("/")[-2]][history["offset"] :] = history["content"]
            elif "query" in request:
                data = answer(request.get("operationName"), (request.get("variables") or {}).get("name"))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"data": data}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", runs
        finally:
            server.shutdown()


def in_mlflow(uri, experiment):
    """Also returns the experiment's only run."""
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    histories = {name: client.get_metric_history(run.info.run_id, name) for name in run.data.metrics}
    return {name: sorted((point.step, point.value) for point in histories[name]) for name in histories}, run


def in_tensorboard(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    return {
        tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }


def in_wandb(folder):
    """wandb reads its log only in Go. It is LevelDB's: blocks of 32 KiB, in which a record may be split."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = folder.glob("wandb/offline-run-*/*.wandb")
    data, place, parts, points = path.read_bytes(), 7, b"", defaultdict(list)
    while place + 7 <= len(data):
        length, kind = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
        parts, place = parts + data[place + 7 : place + 7 + length], place + 7 + length
        place += left if (left := -place % 32768) < 7 else 0
        if kind in (1, 4):  # whole, or the last part
            items, parts = Record.FromString(parts).history.item, b""
            row = {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
            for name in row.keys() - {"step", "_step", "_runtime", "_timestamp"}:
                points[name].append((row["step"], row[name]))
    return dict(points)
