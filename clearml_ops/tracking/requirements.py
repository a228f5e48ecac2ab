"""Lists the packages that an agent installs for a job. The worker may have another platform, and a GPU."""

from collections.abc import Sequence
from importlib import metadata
from urllib.parse import urlsplit

from packaging.requirements import Requirement

from clearml_ops.sources.transfer import STORAGE_PACKAGES


def job_requirements(destination: str, extras: Sequence[str]) -> list[str]:
    """Return the lines of a requirements file, for a job that uploads to `destination` and uses these extras."""
    lines = []
    for requirement in map(Requirement, metadata.requires("mlkit-cli") or ()):
        # Each build of torch brings the Triton that it needs, and a pin of mlkit's own could conflict with that.
        if requirement.name != "triton" and _is_needed(requirement, extras):
            lines.append(_as_installed(requirement))
    # The worker's own configuration, or the job's data, may lead to S3 even if the destination does not.
    schemes = {"s3", urlsplit(destination).scheme} & STORAGE_PACKAGES.keys()
    return lines + [STORAGE_PACKAGES[scheme] for scheme in sorted(schemes)]


def _is_needed(requirement: Requirement, extras: Sequence[str]) -> bool:
    """Return whether a worker on Linux needs the requirement. The extra hub lets it read the Hub's datasets."""
    marker = requirement.marker
    return not marker or any(marker.evaluate({"extra": each, "sys_platform": "linux"}) for each in ("hub", *extras))


def _as_installed(requirement: Requirement) -> str:
    """Pin a requirement to the version that is installed here, without a local suffix such as +cpu."""
    try:
        version = metadata.version(requirement.name).partition("+")[0]
    except metadata.PackageNotFoundError:
        return f"{requirement.name}{requirement.specifier}"
    if requirement.name == "torch":
        # The worker's driver, or its Docker image, may call for an older one.
        return f"torch{requirement.specifier & f'<={version}'}"
    return f"{requirement.name}=={version}"
