"""Pushing the boards, with their folder and data source, to a Grafana. Objects are addressed by uid alone."""

from typing import Any
from urllib.parse import urlsplit

from grafana_api.grafana_api import GrafanaException
from grafana_api.grafana_face import GrafanaFace

from russet.errors import UserError, brief
from russet.monitoring.boards import DATA_SOURCE, board_json
from russet.monitoring.panels import BOARDS

FOLDER = "russet"
_CURES = {
    401: "refused the token. Make a service-account token, and set GRAFANA_TOKEN to it",
    403: "does not let this token do that. Give its service account the Admin role",
    404: "has no Grafana API. Give the address of Grafana's home page",
    409: "already has a folder or data source named russet that is not this one. Rename it",
}


def push(url: str, token: str, prometheus: str | None) -> list[str]:
    """Returns what was changed. Without `prometheus`, the boards use a data source that Grafana already has."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise UserError("That is not a Grafana's address. Write it as https://HOST or http://HOST:3000.")
    host, path = parts.netloc.rpartition("@")[2], parts.path.strip("/")
    grafana = GrafanaFace(token.strip(), host, url_path_prefix=path and f"{path}/", protocol=parts.scheme, timeout=20)
    where = f"{parts.scheme}://{host}/{path}"
    try:
        grafana.folder.get_all_folders()  # From here on, "not found" is about the object and not the address.
        return [*_folder(grafana), *_data_source(grafana, prometheus), *_boards(grafana)]
    except GrafanaException as error:
        cure = _CURES.get(error.status_code, f"answered: {brief(error)}. See its log")
        raise UserError(f"{where} {cure}.") from error
    except (ValueError, TypeError, LookupError) as error:
        raise UserError(f"{where} {_CURES[404]}, and a token on one line.") from error
    except OSError as error:
        raise UserError(
            f"Cannot reach {where} ({type(error).__name__}). Check the address, and that it is up."
        ) from error


def _find(grafana: Any, path: str) -> Any:
    try:
        return grafana.api.GET(path)
    except GrafanaException as error:
        if error.status_code != 404:
            raise
        return None


def _folder(grafana: Any) -> list[str]:
    if _find(grafana, f"/folders/{FOLDER}"):
        return []
    grafana.folder.create_folder("russet", FOLDER)
    return ["folder russet"]


def _data_source(grafana: Any, prometheus: str | None) -> list[str]:
    if not prometheus:
        return []
    wanted = {"uid": DATA_SOURCE, "name": "russet", "type": "prometheus", "access": "proxy", "url": prometheus}
    path = f"/datasources/uid/{DATA_SOURCE}"
    if not (found := _find(grafana, path)):
        grafana.datasource.create_datasource(wanted)
    elif found["url"] != prometheus:
        grafana.api.PUT(path, json=found | {"url": prometheus})
    else:
        return []
    return ["data source russet"]


def _boards(grafana: Any) -> list[str]:
    changed = []
    for board in BOARDS:
        wanted, found = board_json(board), _find(grafana, f"/dashboards/uid/{board.uid}")
        if not found or found["dashboard"].get("description") != wanted["description"]:
            grafana.dashboard.update_dashboard({"dashboard": wanted, "folderUid": FOLDER, "overwrite": True})
            changed.append(f"board {board.title}")
    return changed
