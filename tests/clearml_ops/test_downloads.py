"""Downloads arrive whole, stay inside their folder, and send the token to the file server alone."""

import hashlib
import io
import zipfile
from pathlib import Path

import pytest

from tests.clearml_ops.servers import data as api_answer

TASK = "a" * 32
CONTENT = b"weights"


@pytest.fixture
def download(mlkit, clearml):
    """Return a function that downloads a task with artifacts at the given URIs, where {} is the file server."""

    def call(*uris, files=lambda request: (200, CONTENT), content=CONTENT, **options):
        tokens = iter(["first", "second"])

        def answer(request):
            if request.path == "/auth.login":
                return api_answer(token=next(tokens))
            if request.path != "/tasks.get_all_ex":
                return files(request)
            digest = hashlib.sha256(content).hexdigest()
            artifacts = [{"key": f"k{n}", "uri": uri.format(server.url), "hash": digest} for n, uri in enumerate(uris)]
            return api_answer(tasks=[{"id": TASK, "execution": {"artifacts": artifacts}}])

        server = clearml(answer)
        return mlkit("tasks download", TASK, output="out", **options)

    return call


def written():
    return sorted(str(path) for path in Path().rglob("*") if path.is_file())


def test_a_file_is_checked_and_not_overwritten_unasked(download):
    assert download("{}/a/w.bin").result["files"] == [
        {"path": str(Path("out/w.bin").resolve()), "size_bytes": 7, "verified": True}
    ]
    Path("out/w.bin").write_text("mine")
    assert download("{}/a/w.bin").error(2)["code"] == "output_exists"
    assert download("{}/a/w.bin", overwrite=True).code == 0
    assert Path("out/w.bin").read_bytes() == CONTENT


@pytest.mark.parametrize(
    ("second", "exit_code"),
    [((200, b"changed"), 5), ((200, b"wei", {"Content-Length": 7}), 5), ((404, b""), 3), ((403, b""), 4)],
)
def test_one_bad_file_leaves_nothing(download, second, exit_code):
    outcome = download("{}/one", "{}/two", files=lambda request: (200, CONTENT) if request.path == "/one" else second)
    assert outcome.code == exit_code
    assert written() == []


def test_the_token_goes_to_the_file_server_alone_and_is_renewed(download, serve):
    stranger = serve(lambda request: (200, CONTENT))
    seen = []

    def files(request):
        seen.append(request.authorization)
        return (401, b"") if "first" in request.authorization else (302, b"", {"Location": f"{stranger.url}/moved"})

    assert download("{}/ours", f"{stranger.url}/theirs", files=files).code == 0
    assert seen == ["Bearer first", "Bearer second"]
    assert [request.authorization for request in stranger.requests] == [None, None]


def test_legacy_file_servers_and_substitutions_are_heeded(download, serve, monkeypatch):
    old = serve(lambda request: (200, CONTENT))
    rule = f'{{registered_prefix: "http://gone.test", local_prefix: "{old.url}"}}'
    Path("conf").write_text(f'sdk.storage {{ http.legacy_fileservers: ["{old.url}"], path_substitution: [{rule}] }}')
    monkeypatch.setenv("CLEARML_CONFIG_FILE", "conf")
    assert download("http://gone.test/w.bin").code == 0
    assert [(request.path, request.authorization) for request in old.requests] == [("/w.bin", "Bearer first")]


def test_files_stay_inside_the_folder(download):
    assert download("{}/x/..%2F..%2Fup", "{}/a/same", "{}/b/same").code == 0
    assert written() == ["out/2-k1/same", "out/3-k2/same", "out/_._.._up"]


def test_archives_stay_inside_the_folder(download, tmp_path):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as packed:
        packed.writestr("../../escape", "x")
        packed.writestr("sub/file", "y")
    options = {"files": lambda request: (200, archive.getvalue()), "content": archive.getvalue(), "extract": True}
    for folder in ("out", "elsewhere"):
        Path(folder).mkdir()
    Path("out/sub").symlink_to(tmp_path / "elsewhere")
    assert download("{}/a.zip", **options).code == 2
    assert written() == []
    Path("out/sub").unlink()
    assert download("{}/a.zip", **options).code == 0
    assert written() == ["out/escape", "out/sub/file"]


@pytest.mark.slow
def test_cloud_storage_goes_through_the_sdk(download, tmp_path_factory, monkeypatch):
    stand_in = tmp_path_factory.mktemp("sdk")
    cached = stand_in / "cached"
    cached.write_bytes(CONTENT)
    modules = {
        "__init__.py": f"class StorageManager: get_local_copy = lambda uri, **_: '/w.bin' in uri and {str(cached)!r}",
        "storage/helper.py": "class StorageHelper: get = lambda uri: StorageHelper",
        "utilities/check_updates.py": "class CheckPackageUpdates: pass",
    }
    for name, source in modules.items():
        (stand_in / "clearml" / name).parent.mkdir(parents=True, exist_ok=True)
        (stand_in / "clearml" / name).write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(stand_in))
    assert download("s3://bucket/w.bin").result["files"][0]["verified"]
    assert download("s3://bucket/other.bin", overwrite=True).error(1)["code"] == "download_failed"


@pytest.mark.slow
def test_a_local_adapter_is_a_model_until_it_is_overwritten(train, mlkit, data):
    first = train(max_steps=1).result["task_id"]
    assert mlkit("models download", first, output="copy").code == 0
    assert mlkit("optimize eval", adapter="copy", data=data).code == 0
    second = train(max_steps=1, overwrite=True).result["task_id"]
    assert [model["id"] for model in mlkit("models list").result["items"]] == [second]
    assert second in mlkit("optimize eval", adapter=first, data=data).error(3)["message"]
