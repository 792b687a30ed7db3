import time
from concurrent.futures import ThreadPoolExecutor

from ray import cloudpickle
from ray.serve.config import RequestRouterConfig

from conf.load import load
from registry.stores import Stores
from serve.control import applications


def test_the_supervisors_threads_can_start_submissions_at_the_same_moment(monkeypatch):
    launched, dumps = [], cloudpickle.dumps
    monkeypatch.setattr(cloudpickle, "dumps", lambda *arguments: time.sleep(0.05) or dumps(*arguments))
    monkeypatch.setattr(applications, "launch", lambda name, _: launched.append(name))
    registry = Stores.from_environment().registry()
    submissions = [registry.create("folder", "m", "bf16", load(None, ["serve.replicas=1-2"])) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda submission: applications.start(submission, "artifacts", 0), submissions))
    assert sorted(launched) == sorted(applications.PREFIX + submission.id for submission in submissions)


def test_serve_pickles_its_router_once_however_many_configs_it_builds(monkeypatch):
    first = RequestRouterConfig().get_serialized_request_router_cls()
    monkeypatch.setattr(cloudpickle, "dumps", None)
    assert RequestRouterConfig().get_serialized_request_router_cls() == first
    assert cloudpickle.loads(first).__name__ == RequestRouterConfig().get_request_router_class().__name__
