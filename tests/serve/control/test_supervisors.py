import contextlib

from conf.load import flatten, load
from registry.lease import held_names
from registry.stores import Stores
from registry.submission import Status
from serve.control import supervisor
from serve.control.fleet import Service
from tests.support import servers


def test_of_two_supervisors_one_decides_and_the_other_takes_over(monkeypatch):
    monkeypatch.setattr(supervisor, "keep_log", lambda *_: None)
    monkeypatch.setattr(supervisor, "TERM_S", 2.0)
    registry = (stores := Stores.from_environment()).registry()

    def announce(name):
        registry.move(id := registry.create("model", name, "bf16", load(None)).id, Status.FAILED, "It broke.")
        servers.eventually(lambda: not registry.unsent_events(1), 60)
        return id

    with servers.webhook() as receiver, contextlib.ExitStack() as stack:
        service = Service("", flatten(load(None, [f"watch.webhook={receiver.url}"])))
        both = []
        for _ in range(2):
            both.append(supervisor.Supervisor(stores, service))
            stack.callback(both[-1].__del__)  # as Serve ends one
            servers.eventually(lambda: held_names(registry.engine, "supervisor"))
        ids = [announce(f"model{number}") for number in range(3)]
        assert [one.decides for one in both] == [True, False]
        both[0].__del__()
        servers.eventually(lambda: both[1].decides, 60)
        ids.append(announce("later"))
    assert [sum(id in str(message) for message in receiver.heard) for id in ids] == [2] * 4
