"""The `[tracing]` section, and the parts that tracing replaces. OpenTelemetry is loaded only when it is on."""

from collections.abc import Sequence

from natter.agent.errors import missing_extra
from natter.agent.model import Model
from natter.agent.settings import Section
from natter.agent.tool import Toolbox
from natter.bus.connection import Connection
from natter.conversation.setup import WatchRun
from natter.gateways.http.traces import RequestTrace
from natter.runtime.observability.metrics import Metrics, Telemetry
from natter.tools.catalogue import Catalogue


class TracingSettings(Section, frozen=True):
    """The rest is set by OpenTelemetry's own `OTEL_*` variables."""

    enabled: bool = False


class Tracing:
    """Tracing that is off: every part is the plain one."""

    watch_run: WatchRun | None = None

    def connection(self) -> Connection:
        return Connection()

    def model(self, model: Model) -> Model:
        return model

    def toolbox(self, toolbox: Catalogue) -> Toolbox:
        return toolbox

    def telemetry(self, metrics: Metrics, toolboxes: Sequence[Toolbox]) -> Telemetry:
        return Telemetry(metrics, toolboxes)

    def request(self, headers: dict[str, str]) -> RequestTrace:
        return RequestTrace(headers)

    async def aclose(self) -> None:
        pass


def load_tracing(settings: TracingSettings, agent_name: str = "natter") -> Tracing:
    if not settings.enabled:
        return Tracing()
    try:
        from natter.runtime.observability.otel import OtelTracing
    except ImportError:
        raise missing_extra("tracing.enabled: OpenTelemetry is missing", "otel") from None
    return OtelTracing(agent_name)
