"""Which Prefect server a run uses. Prefect reads its settings on import, so it is imported late."""

import os
import re
from pathlib import Path

from patchwell.errors import PatchwellError


def keep_prefect_local() -> None:
    """Keep Prefect from contacting other hosts, and give its temporary server time. The user's own settings win."""
    os.environ.setdefault("DO_NOT_TRACK", "1")
    os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
    # Its first start takes most of the 20 s that Prefect allows.
    os.environ.setdefault("PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS", "180")


def prefect_home() -> Path:
    """Return the folder in which Prefect keeps its profiles and its database."""
    return Path(os.environ.get("PREFECT_HOME", "~/.prefect")).expanduser()


def configured_api() -> str | None:
    """Return the Prefect API that the environment, a profile or a settings file names, if any does."""
    if "PREFECT_API_URL" in os.environ:
        return os.environ["PREFECT_API_URL"] or None
    if not _a_file_may_name_an_api():
        return None
    from prefect.settings import get_current_settings

    return get_current_settings().api.url


def _a_file_may_name_an_api() -> bool:
    """Glance at the files that Prefect reads, which spares most runs the seconds that importing it takes."""
    profiles = Path(os.environ.get("PREFECT_PROFILES_PATH", prefect_home() / "profiles.toml"))
    return (
        Path("prefect.toml").is_file()
        or _mentions(Path("pyproject.toml"), b"tool.prefect")
        or _mentions(profiles, b"prefect_api_url")
        or _mentions(Path(".env"), b"prefect_api_url")
    )


def _mentions(file: Path, word: bytes) -> bool:
    try:
        return word in file.read_bytes().lower()
    except OSError:
        return False


def check_reachable() -> None:
    """Raise `PatchwellError` unless the configured API answers."""
    from prefect.client.orchestration import get_client

    with get_client(sync_client=True) as client:
        if client.api_healthcheck() is not None:
            raise PatchwellError(
                f"the configured Prefect API, {without_password(str(client.api_url))}, doesn't answer; "
                "start it, or set PREFECT_API_URL to nothing to run without it"
            )


def without_password(url: str) -> str:
    """Return a URL without its user name and password, so that it can be printed."""
    return re.sub(r"(?<=://)[^/]*@", "", url)


def configure_for_command(force_flow: bool) -> None:
    """Set Prefect up for a flow that the command may run in its own process."""
    # The command shows progress and errors itself; the logs still reach the server.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    if force_flow and os.environ.get("PREFECT_API_URL") == "":  # Prefect would try to send its events there.
        del os.environ["PREFECT_API_URL"]


def isolated_environment(home: Path) -> dict[str, str]:
    """Return the environment for a child, run in `home`, that must use a temporary server whatever is configured."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
    environment["PREFECT_HOME"] = str(home)
    return environment
