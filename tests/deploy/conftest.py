import contextlib
import shutil

import pytest

from tests.deploy.image import Image
from tests.deploy.programs import running


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    folder = tmp_path_factory.mktemp("image")
    try:
        yield Image(folder)
    finally:
        shutil.rmtree(folder)


@pytest.fixture
def start():
    """Starts a program for the length of the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *command, **variables: stack.enter_context(running(*command, **variables))
