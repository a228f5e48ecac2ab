"""Downloads from cloud storage. A child process, because ClearML's SDK patches the process that imports it."""

from mlkit_core.process import Channel


def main(download: dict[str, str], channel: Channel) -> bool:
    from clearml.storage.helper import StorageHelper

    return bool(StorageHelper.get(download["uri"]).download_to_file(download["uri"], download["target"]))
