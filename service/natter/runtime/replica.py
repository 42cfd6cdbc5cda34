"""The parts of a replica that its actors share."""

from dataclasses import dataclass

from natter.bus.files import Files
from natter.bus.jetstream import JetStream
from natter.bus.outbox import Outbox
from natter.bus.ownership import Ownership
from natter.bus.storage import Storage
from natter.bus.streams import Inbox
from natter.bus.subjects import Names
from natter.bus.wire import Reader
from natter.conversation.setup import Setup
from natter.runtime.admission import Admission
from natter.runtime.metrics import Metrics
from natter.runtime.telemetry import Telemetry
from natter.session.images import ImageLimits


@dataclass(slots=True)
class Replica:
    js: JetStream
    names: Names
    inbox: Inbox
    outbox: Outbox
    reader: Reader
    files: Files
    ownership: Ownership
    admission: Admission
    image_limits: ImageLimits
    setup: Setup
    metrics: Metrics
    telemetry: Telemetry
    storage: Storage
