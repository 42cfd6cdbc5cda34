"""The `[tracing]` section, and the parts of a replica that tracing replaces. OpenTelemetry is loaded only when on."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from natter.agent.errors import ConfigError
from natter.agent.model import Model
from natter.agent.settings import Section
from natter.agent.tool import Toolbox
from natter.bus.connection import Connection
from natter.conversation.setup import WatchRun
from natter.runtime.observability.metrics import Metrics, Telemetry
from natter.tools.catalogue import Catalogue

if TYPE_CHECKING:
    from natter.runtime.config import Config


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

    async def aclose(self) -> None:
        pass


def load_tracing(config: "Config") -> Tracing:
    if not config.tracing.enabled:
        return Tracing()
    try:
        from natter.runtime.observability.otel import OtelTracing
    except ImportError:
        raise ConfigError(
            "tracing.enabled: OpenTelemetry is missing; install natter with its extra `otel`: pip install '.[otel]'"
        ) from None
    return OtelTracing(config.agent.name)
