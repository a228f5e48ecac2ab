"""Every tool is described well, has a simple schema, and speaks in an agent's terms."""

import json
import re
from pathlib import Path

import jsonschema
import pytest
from mcp import MCPError

from mlkit_cli.serve import reference
from mlkit_cli.serve.tools import TOOLS, describe

ROOT = Path(__file__).parents[3]
each_tool = pytest.mark.parametrize("name", TOOLS)
NEEDS_NO_PAGES = {
    "compare_tasks",
    "check_task_metrics",
    "get_model_info",
    "evaluate_lora_adapter",
    "inspect_training_data",
    "optimize_lora_backpropagation",
}
"""Their lists are as long as an argument says, or have a few entries."""


def field_descriptions(schema):
    """Yield the description of each field in a schema, at any depth, or None for a field without one."""
    if isinstance(schema, dict):
        for field in schema.get("properties", {}).values():
            yield field.get("description")
        yield from field_descriptions(list(schema.values()))
    elif isinstance(schema, list):
        for inner in schema:
            yield from field_descriptions(inner)


def test_the_snapshots_and_the_reference_are_fresh():
    files = reference.files()
    assert {path: (ROOT / path).read_text(encoding="utf-8") for path in files} == files, "run: make man"
    assert {path.stem for path in (ROOT / "tests/cli/serve/snapshots").iterdir()} == TOOLS.keys()


@each_tool
def test_a_tool_is_named_and_described(name):
    tool = describe(name)
    assert re.fullmatch(r"[a-z]+(_[a-z]+)+", name)
    assert 50 <= len(tool["description"]) <= 200
    assert "Returns" in tool["description"]
    assert (TOOLS.keys() - {name}) & set(re.findall(r"\w+", tool["description"])) or name == "merge_lora_adapter"
    assert all(field["description"] for field in tool["outputSchema"]["properties"].values())
    assert all(field_descriptions(TOOLS[name].result.model_json_schema(mode="serialization")))
    assert [type(hint) for hint in tool["annotations"].values()] == [bool] * 4


@each_tool
def test_arguments_are_flat_bounded_and_exemplified(name):
    schema = describe(name)["inputSchema"]
    jsonschema.Draft202012Validator.check_schema(schema)
    assert not schema["properties"].keys() & {"trust_remote_code", "url", "config", "png", "follow", "detach"}
    for field in schema["properties"].values():
        kind = field.get("items", field)
        assert field["description"]
        assert kind["type"] in ("string", "integer", "number", "boolean")
        if kind["type"] == "string":
            assert kind.get("enum") or field["examples"]
        elif kind["type"] != "boolean":
            assert kind.keys() & {"minimum", "exclusiveMinimum"}
        for example in field.get("examples", ()):
            jsonschema.validate(example, field)


@each_tool
def test_writes_survive_a_retry_and_lists_have_pages(name):
    tool = describe(name)
    arguments = tool["inputSchema"]["properties"]
    keys = tool["outputSchema"]["properties"]
    assert tool["annotations"]["idempotentHint"] or "request_id" in arguments
    lists = [key for key, field in keys.items() if field.get("items", {}).get("type") == "object"]
    if lists and tool["annotations"]["readOnlyHint"] and name not in NEEDS_NO_PAGES:
        assert arguments.keys() >= {"cursor", "tail" if name == "get_task_logs" else "limit"}
        assert keys.keys() >= {"total", "next_cursor"}


def test_unknown_arguments_and_tools_are_refused_by_name(connect):
    agent = connect(toolsets="optimize,tasks,models,session,manage")
    for name in TOOLS:
        error = agent.error(name, trust_remote_code=True)
        assert error["code"] == "unknown_argument"
        assert error["category"] == "user_fixable"
        assert "trust_remote_code" in error["message"]
        assert name in error["hint"]
    assert "Did you mean limit?" in agent.error("list_tasks", limt=1)["hint"]
    with pytest.raises(MCPError, match="no tool"):
        agent.call("list_task")


@pytest.mark.slow
def test_errors_speak_of_tools_and_arguments(connect, model):
    agent = connect()
    assert "list_tasks" in agent.error("get_task_info", task_id="local-0")["hint"]
    assert "list_sessions" in agent.error("generate_response", session_id="0", prompt="Hi")["hint"]
    for error in (
        agent.error("list_tasks", since="soon"),
        agent.error("start_lora_training", model=str(model)),
        agent.error("list_tasks", limit=0),
    ):
        assert "--" not in json.dumps(error)


def test_toolsets_and_read_only(connect):
    commands = [TOOLS[name].command for name in connect(toolsets="session,models").tools()]
    nouns = {command.split()[0] for command in commands if command}
    assert nouns == {"session", "models"}
    agent = connect(read_only=True, toolsets="optimize,tasks,models,session,manage")
    offered = agent.tools()
    assert all(tool.annotations.read_only_hint for tool in offered.values())
    assert {agent.error(name)["code"] for name in TOOLS.keys() - offered.keys()} == {"read_only"}


def test_the_default_list_is_small_and_titled(connect):
    tools = [
        tool.model_dump(by_alias=True, exclude_none=True, exclude={"output_schema"})
        for tool in connect().tools().values()
    ]
    assert len(json.dumps(tools, separators=(",", ":"))) < 70_000
    whole = [tool.model_dump(by_alias=True, exclude_none=True) for tool in connect().tools().values()]
    assert len(json.dumps(whole, separators=(",", ":"))) < 137_000
    assert all(tool["title"] for tool in tools)
    assert list(describe("start_lora_training")["inputSchema"]["properties"])[:3] == ["model", "data", "output"]


@each_tool
def test_help_says_nothing_that_is_only_for_commands(name):
    only_for_commands = r"--\w+|standard input|[Mm]ay be repeated|\b[Aa] command |mlkit [a-z]+ list\b"
    assert re.findall(only_for_commands, json.dumps(describe(name))) == []


@pytest.mark.parametrize("toolset", ["optimize", "tasks", "models", "session", "manage"])
def test_a_toolset_stands_alone(connect, toolset):
    agent = connect(toolsets=toolset)
    offered = agent.tools()
    named = re.findall(r"\w+", " ".join([agent.client.instructions, *(tool.description for tool in offered.values())]))
    assert TOOLS.keys() & named <= offered.keys()
    assert "wait_for_task" in offered or toolset in ("models", "session")


@pytest.mark.slow
def test_only_manage_changes_clearml(connect):
    usual = connect()
    managing = connect(toolsets="optimize,manage")
    assert managing.tools().keys() - usual.tools().keys() == {"update_task", "update_model", "clone_task"}
    assert "manage" in usual.error("start_lora_training", clearml_queue="gpu")["hint"]
    assert managing.error("start_lora_training", clearml_queue="gpu")["code"] == "clearml_not_configured"


@pytest.mark.slow
def test_results_speak_of_arguments_and_either_spelling_is_taken(connect):
    agent = connect()
    plan = agent.call("optimize_lora_backpropagation", model="LLAMA_3_70B_INSTRUCT", gpu="H100", rank=8)
    assert plan["fits"]
    assert plan["streamed_layers"] > 0
    plan = agent.call(
        "optimize_lora_backpropagation", model="LLAMA_3_70B_INSTRUCT", gpu="H100", rank=8, stream_weights="off"
    )
    assert plan["lora_rank"] == 8
    assert "--" not in json.dumps(plan)
    assert any(re.fullmatch(r"nproc=\d+ shard=true", each) for each in plan["would_fit_with"])
    assert agent.error("list_tasks", project="none", tag="t")["code"] == "project_not_found"
    assert agent.error("start_lora_training", lora_rank=4, rank=8)["code"] == "invalid_argument"


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_read_only_server_evaluates_and_stores_nothing(connect, train, data):
    run_id = train(max_steps=1).result["task_id"]
    for read_only, stored_as in ((True, None), (False, "chats.jsonl")):
        agent = connect(read_only=read_only)
        assert agent.tools()["evaluate_lora_adapter"].annotations.read_only_hint is read_only
        assert agent.call("evaluate_lora_adapter", adapter=run_id, data=str(data))["stored_as"] == stored_as
        assert agent.call("list_tasks", sort="chats.jsonl/loss")["total"] == (0 if read_only else 1)
