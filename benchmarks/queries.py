"""List, search and compare as whole processes: mlkit beside ClearML's SDK and one bare HTTP request.

Reads from the server that CLEARML_API_HOST, CLEARML_API_ACCESS_KEY and CLEARML_API_SECRET_KEY name.
"""

import argparse
import json
import subprocess
import sys
import time
from statistics import median

from tabulate import tabulate

MLKIT = [sys.executable, "-m", "mlkit_cli", "tasks"]
SDK = """
from clearml import Task
from clearml.utilities.check_updates import CheckPackageUpdates
CheckPackageUpdates._package_version_checked = True
"""
BARE = """
import base64, os, sys, urllib.request as http
keys = base64.b64encode(f"{os.environ['CLEARML_API_ACCESS_KEY']}:{os.environ['CLEARML_API_SECRET_KEY']}".encode())
headers = {"Authorization": b"Basic " + keys, "Content-Type": "application/json"}
http.urlopen(http.Request(os.environ["CLEARML_API_HOST"] + "/tasks.get_all_ex", sys.argv[1].encode(), headers)).read()
"""


def seconds(commands: list[list[str]], rounds: int) -> list[float]:
    """Each command's median time. They take turns, so that a noisy neighbour slows them alike."""

    def once(command: list[str]) -> float:
        start = time.perf_counter()
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        return time.perf_counter() - start

    return list(map(median, zip(*([once(command) for command in commands] for _ in range(rounds)), strict=True)))


def mlkit_items(*arguments: str) -> list[dict[str, str]]:
    return json.loads(subprocess.check_output([*MLKIT, *arguments, "--json"]))["items"]


def main(project: str, text: str, rounds: int) -> None:
    ids = [task["id"] for task in mlkit_items("list", "--project", project, "--status", "completed", "--limit", "3")]
    project_id = mlkit_items("projects", project)[0]["id"]
    page = {"page": 0, "page_size": 20, "order_by": ["-created"]}
    fields = ["name", "status", "created"]
    search = page | {"_any_": {"pattern": text, "fields": ["name", "comment", "tags", "id"]}}
    query = f"Task.query_tasks({project!r}, additional_return_fields={fields!r}, task_filter={{!r}})"
    cases = {
        "list": (["list", "--project", project], query.format(page), page),
        "search": (["search", text, "--project", project], query.format(search), search),
        "compare": (
            ["compare", *ids],
            f"[(t.get_parameters(), t.get_last_scalar_metrics()) for t in Task.get_tasks({ids!r})]",
            {"id": ids, "only_fields": ["hyperparams", "last_metrics"]},
        ),
    }
    rows = []
    for name, (arguments, sdk_call, request) in cases.items():
        body = json.dumps({"project": [project_id], "only_fields": fields} | request)
        commands = ([*MLKIT, *arguments], [sys.executable, "-c", SDK + sdk_call], [sys.executable, "-c", BARE, body])
        rows.append([name, *seconds(list(commands), rounds)])
    print(tabulate(rows, ["median s", "mlkit", "SDK", "bare HTTP"], floatfmt=".2f"))
    plain, importing = seconds([[*MLKIT, "list"], [sys.executable, "-c", "import clearml"]], rounds)
    print(f"mlkit tasks list: {plain:.2f} s; import clearml: {importing:.2f} s; ratio {plain / importing:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--project", default="Bulk")
    parser.add_argument("--text", default="sweep-04242", help="what to search for")
    parser.add_argument("--rounds", type=int, default=7)
    main(**vars(parser.parse_args()))
