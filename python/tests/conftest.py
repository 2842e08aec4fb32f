import contextlib
import os
import uuid

import pytest
from player import Player
from scripted import ScriptedEngine
from support import OPERATOR_SETTINGS, TOKEN, Deployment, Policy, Proxy

from trialflow import AsyncClient, Client


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    for name in filter(OPERATOR_SETTINGS.match, list(os.environ)):
        monkeypatch.delenv(name)
    # A test that hangs then ends by itself.
    monkeypatch.setenv("AGENT_TRIAL_TIMEOUT", "180")


@pytest.fixture(scope="session")
def deployment(tmp_path_factory):
    with contextlib.closing(Deployment(tmp_path_factory.mktemp("deployment"))) as deployment:
        deployment.start()
        yield deployment


@pytest.fixture
def policy():
    with contextlib.closing(Policy()) as policy:
        yield policy
        policy.release.set()


@pytest.fixture
def proxy(deployment):
    with contextlib.closing(Proxy(deployment)) as proxy:
        yield proxy


@pytest.fixture
def client(deployment):
    return Client(deployment.url, token=TOKEN)


@pytest.fixture
def async_client(deployment):
    return AsyncClient(deployment.url, token=TOKEN)


@pytest.fixture
def engine(client):
    with contextlib.closing(ScriptedEngine(client)) as engine:
        yield engine


@pytest.fixture
def player(deployment, client):
    return Player(deployment, client)


@pytest.fixture
def id():
    return str(uuid.uuid4())
