"""An environment or a retriever that `russet serve` runs elsewhere."""

from russet.environments.config import GRADING_KEYS, PATIENT_TIMEOUT, EnvSection
from russet.environments.hosting.calls import FAULTS, Json, Proxy
from russet.environments.protocol import TaskInfo, Unavailable
from russet.environments.retrieval.index import Passage, bounded
from russet.errors import UserError, brief
from russet.http.client import JsonClient, NoAnswer

KEY_VARIABLE = "RUSSET_API_KEY"


class _Server:
    def __init__(self, url: str, key: str | None, timeout: float | None) -> None:
        self._api = JsonClient(url, key, timeout or PATIENT_TIMEOUT)

    def ask(self, route: str, request: Json | None = None) -> Json:
        try:
            status, answered = self._api.ask(route, request)
        except NoAnswer as error:
            raise Unavailable(f"{error} Check that `russet serve` is running there.") from error
        if status == 401:
            raise Unavailable(f"{self._api} refuses the API key. Set {KEY_VARIABLE} to the server's.")
        if status != 200 and answered.get("fault") not in FAULTS:
            raise Unavailable(f"{self._api} answered {status}. Check that it is a `russet serve`, and its log.")
        return answered

    def info(self) -> TaskInfo:
        try:
            return TaskInfo.model_validate(self.ask("task_info")["task"])
        except (KeyError, ValueError) as error:
            raise UserError(f"{self._api} is not a task server ({brief(error)}). Check the URL.") from error


class RemoteEnvironment(Proxy):
    def __init__(self, config: EnvSection, key: str | None) -> None:
        self._server = _Server(config.url, key, config.timeout and config.timeout + PATIENT_TIMEOUT)
        self.info = self._server.info()
        if self.info.name != config.name:
            raise UserError(f"The task server runs {self.info.name}, not {config.name}. Correct env.name or env.url.")
        for name, value in config.model_dump(include=GRADING_KEYS, exclude_defaults=True).items():
            if self.info.settings.get(name) != value:
                raise UserError(f"The task server decides env.{name}. Give it `--set env.{name}={value}` too.")

    def send(self, route: str, request: Json) -> Json:
        return self._server.ask(route, request)


class RemoteRetriever:
    def __init__(self, config: EnvSection, key: str | None, digest: str | None = None) -> None:
        """With no `digest`, the server is asked now which index it has."""
        self._server = _Server(config.retriever_url, key, config.timeout)
        if not (digest := digest or self._server.info().index):
            raise UserError(
                "The server at env.retriever_url has no index. Start it as: russet serve search --index DIR"
            )
        self.digest: str = digest

    def search(self, query: str, count: int) -> list[Passage]:
        answered = self._server.ask("search", {"query": bounded(query), "count": count})
        if answered.get("index") != self.digest:
            raise Unavailable("The retriever has another index than the run's. Serve a copy of the run's.")
        return [Passage.model_validate(each) for each in answered["passages"]]
