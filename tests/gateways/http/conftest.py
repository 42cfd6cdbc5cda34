import pytest

from tests.gateways.http.door import Door, Provider


@pytest.fixture
async def provider():
    async with Provider() as provider:
        yield provider


@pytest.fixture
async def door(rig, provider):
    """Not started: call `await rig.start(...)` and `await door.start(...)`."""
    async with Door(rig, provider) as door:
        yield door
