"""Provides a small ClearML server that keeps state, for tests that write. It acts as server 2.3.0 was seen to."""

import copy
import email
import json
import re
import uuid
from collections import Counter, defaultdict
from datetime import UTC, datetime
from urllib.parse import unquote

from tests.clearml_ops.servers import data

STATUSES = {
    "started": "in_progress",
    "completed": "completed",
    "failed": "failed",
    "stopped": "stopped",
    "publish": "published",
}

NEXT_STATUSES = {
    "created": {"queued", "in_progress"},
    "queued": {"created", "in_progress", "stopped"},
    "in_progress": {"stopped", "failed", "created", "completed"},
    "stopped": {"created", "failed", "queued", "in_progress", "published", "completed"},
    "failed": {"created", "stopped", "published", "queued"},
    "completed": {"published", "in_progress", "created"},
}
"""Without `force`, a task may keep its status or take one of these."""
ONLY_WHILE_OPEN = {
    *("add_or_update_model", "add_or_update_artifacts", "delete_artifacts"),
    *("edit_hyper_params", "delete_hyper_params", "edit_configuration"),
}
"""These work on a draft, and with `force` on a task that is queued or in progress. The first needs no `force`."""


class Refused(Exception):
    """Makes the server answer with HTTP 400."""


class TeamServer:
    """Answers as the API and the file server. A test plays a person in the web app through `call`."""

    def __init__(self):
        self.tasks = {}
        self.models = {}
        self.projects = {}
        self.files = {}
        self.events = defaultdict(list)
        self.calls = Counter()
        self.queues = {"q1": {"id": "q1", "name": "gpu", "entries": []}}
        self.workers = []
        self.fault = lambda request: None
        """A test may replace this with a function that answers some requests in the server's place."""

    def __call__(self, request):
        if answer := self.fault(request):
            return answer
        if request.path == "/":
            form = email.message_from_bytes(
                f"Content-Type: {request.headers['Content-Type']}\n\n".encode() + request.body
            )
            self.files |= {
                each.get_param("name", header="content-disposition"): each.get_payload(decode=True)
                for each in form.get_payload()
            }
            return 200, []
        if request.method != "POST":
            content = (self.files.pop if request.method == "DELETE" else self.files.get)(unquote(request.path), None)
            return (404, b"") if content is None else (200, content)
        if request.path == "/events.add_batch":
            for event in map(json.loads, request.body.splitlines()):
                self.events[event["task"]].append(event)
                if event.get("iter", 0) > self.tasks[event["task"]].get("last_iteration", 0):
                    self.tasks[event["task"]]["last_iteration"] = event["iter"]
            return data(errors=0)
        try:
            return data(**self.call(request.path[1:], **json.loads(request.body)) or {})
        except Refused as error:
            return 400, {"meta": {"result_msg": str(error)}, "data": {}}

    def call(self, endpoint, **body):
        """Carry out one call of the API, and return its data."""
        self.calls[endpoint] += 1
        service, action = endpoint.split(".")
        if action.startswith("get_all"):
            rows = self.workers if service == "workers" else getattr(self, service).values()
            found = [each for each in rows if self._matches(each, body)]
            return {service: list(map(self._joined, found)) if action.endswith("_ex") else found}
        if action == "create":
            return {"id": self._create(service, body)}
        if service == "tasks" and action != "get_configurations" and "ids" not in body:
            task = self.tasks[body.pop("task")]
            if task["status"] == "published" and action not in ("clone", "delete"):
                raise Refused("Invalid task status: published")
            self._require_allowed(task["status"], action, body.pop("force", False))
            return self._change_task(task, action, body)
        return self._other(service, action, body)

    def points(self, task_id, metric="loss"):
        """Return the steps and values that a task was sent for a metric."""
        return [(each["iter"], each["value"]) for each in self.events[task_id] if each.get("metric") == metric]

    @staticmethod
    def _require_allowed(status, action, is_forced):
        new_status = (STATUSES | {"enqueue": "queued", "stop": "stopped"}).get(action, status)
        if not is_forced and new_status != status and new_status not in NEXT_STATUSES[status]:
            raise Refused(f"Invalid status change: current_status={status}, new_status={new_status}")
        is_open = status in ("queued", "in_progress") and (is_forced or action == "add_or_update_model")
        is_refused = not is_open if action in ONLY_WHILE_OPEN else action == "edit" and not is_forced
        if status != "created" and is_refused:
            raise Refused(f"Invalid task status: expected=created, status={status}")

    def _create(self, service, fields):
        empty = {
            "status": "created",
            "tags": [],
            "system_tags": [],
            "runtime": {},
            "configuration": {},
            "execution": {"artifacts": []},
            "models": {"input": [], "output": []},
        }
        row = (empty if service == "tasks" else {"ready": True}) | copy.deepcopy(fields) | {"id": uuid.uuid4().hex}
        getattr(self, service)[row["id"]] = row
        return row["id"]

    def _change_task(self, task, action, body):
        match action:
            case _ if action in STATUSES:
                task.update(status=STATUSES[action], status_reason=body.get("status_reason", ""), status_message="")
                task["status_changed"] = datetime.now(UTC).isoformat()
            case "stop":
                task.update({"status_message": "stopping"} if task.get("last_worker") else {"status": "stopped"})
            case "reset":
                task.update(
                    status="created", runtime={}, models={"input": [], "output": []}, execution={"artifacts": []}
                )
                drafts = [key for key, each in self.models.items() if each["task"] == task["id"] and not each["ready"]]
                self.models = {key: each for key, each in self.models.items() if key not in drafts}
                self.events.pop(task["id"], None)
            case "delete":
                del self.tasks[task["id"]]
            case "enqueue":
                task["status"] = "queued"
                task["execution"]["queue"] = {"id": "q1", "name": self.queues[body["queue"]]["name"]}
            case "clone":
                copied = {key: task[key] for key in ("tags", "hyperparams", "configuration", "script", "project")}
                fields = {
                    "name": body.get("new_task_name", "clone"),
                    "system_tags": body.get("new_task_system_tags", []),
                    "container": body.get("new_task_container") or task.get("container"),
                }
                return {"id": self._create("tasks", copied | fields | {"parent": task["id"]})}
            case "edit_hyper_params":
                for each in body["hyperparams"]:
                    task["hyperparams"].setdefault(each["section"], {})[each["name"]] = each
            case "delete_hyper_params":
                task["hyperparams"].pop(body["hyperparams"][0]["section"], None)
            case "edit_configuration":
                task["configuration"] = {each["name"]: each for each in body["configuration"]}
            case "add_or_update_model":
                task["models"][body["type"]] = [{"name": body["name"], "model": body["model"]}]
            case "add_or_update_artifacts" | "delete_artifacts":
                keys = [each["key"] for each in body["artifacts"]]
                others = [each for each in task["execution"]["artifacts"] if each["key"] not in keys]
                task["execution"]["artifacts"] = others + (body["artifacts"] if action.startswith("add") else [])
            case "edit" | "update" | "ping":
                for field, value in body.items():
                    task[field] = task[field] | value if field in ("models", "execution") else value
            case _:
                raise Refused(f"Unknown action {action}")
        return None

    def _other(self, service, action, body):
        if action == "get_entities_count":
            kind = "tasks" if "tasks" in body else "models"
            return {kind: len(self.call(f"{kind}.get_all", **body[kind])[kind])}
        ids = body.get("ids") or body.get("tasks") or filter(None, [body.get("model")])
        rows = [getattr(self, service)[each] for each in ids]
        match action:
            case "login":
                return {"token": "token"}
            case "get_task_log":
                if "from_timestamp" in body:
                    return {"events": []}
                log = [each for each in self.events[body["task"]] if "msg" in each]
                return {"events": log[-1:]}
            case "get_configurations":
                return {"configurations": [{"configuration": list(each["configuration"].values())} for each in rows]}
            case "update_tags":
                rows[0]["tags"] = sorted({*rows[0]["tags"], *body.get("add_tags", ())} - {*body["remove_tags"]})
            case "archive_many" | "unarchive_many":
                rows[0]["system_tags"] = ["archived"] if action == "archive_many" else []
            case "update" | "set_ready":
                rows[0].update({"name": body["name"]} if action == "update" else {"ready": True})
            case _:
                raise Refused(f"Unknown action {action}")
        return None

    def _joined(self, row):
        """Expand the ids of a row's task, parent, project and models into documents, as `get_all_ex` does."""
        joined = row | {field: {"id": row[field]} for field in ("task", "parent") if field in row}
        if row.get("project") in self.projects:
            joined["project"] = self.projects[row["project"]]
        if "models" in row:
            joined["models"] = {
                role: [each | {"model": {"id": each["model"]}} for each in models if each["model"] in self.models]
                for role, models in row["models"].items()
            }
        return joined

    @staticmethod
    def _matches(row, query):
        required = {
            field: query.get("filters", {}).get(field, {}).get("all", {}).get("include", [])
            for field in ("tags", "system_tags")
        }
        if query.get("type") == ["data_processing"]:
            required["system_tags"] = ["dataset"]
        for field, tags in required.items():
            if not {*tags, *(tag for tag in query.get(field, ()) if tag[0] != "-")} <= set(row.get(field, ())):
                return False
        anywhere = query.get("_any_", {"pattern": "", "fields": ["id"]})
        texts = [
            text
            for field in anywhere["fields"]
            for text in (row.get(field, []) if field == "tags" else [row.get(field, "")])
        ]
        return (
            all(row.get(field) in query[field] for field in ("id", "task", "status") if field in query)
            and re.search(query.get("name", ""), row.get("name", "")) is not None
            and any(re.search(anywhere["pattern"], text) for text in texts)
        )
