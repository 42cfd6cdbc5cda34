"""The parts of a replica that its actors share."""

from dataclasses import dataclass

from natter.bus.files import Files
from natter.bus.index import Index
from natter.bus.jetstream import JetStream
from natter.bus.outbox import Outbox
from natter.bus.storage import Storage
from natter.bus.streams import Inbox
from natter.cluster.admission import Admission
from natter.cluster.ownership import Ownership
from natter.cluster.timers import Timers
from natter.conversation.setup import Setup
from natter.protocol.inputs import Limits
from natter.protocol.parser import Parser
from natter.protocol.subjects import Names
from natter.reports.recorder import Recorder
from natter.runtime.observability.metrics import Metrics, Telemetry
from natter.session.images import ImageLimits


@dataclass(slots=True)
class Replica:
    js: JetStream
    names: Names
    inbox: Inbox
    outbox: Outbox
    parser: Parser
    files: Files
    ownership: Ownership
    admission: Admission
    image_limits: ImageLimits
    setup: Setup
    metrics: Metrics
    telemetry: Telemetry
    storage: Storage
    index: Index
    timers: Timers
    limits: Limits
    recorder: Recorder
