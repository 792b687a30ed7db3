import multiprocessing
import time
from types import SimpleNamespace

import pytest
import torch

from modeling.backends import machine
from modeling.backends.cpu import cores
from modeling.backends.cpu.cores import Board, CoreShare, threads_for


@pytest.mark.parametrize(
    ("count", "busy", "expected"), [(8, 1, [8]), (8, 2, [4, 4]), (8, 3, [3, 3, 2]), (2, 3, [1, 1, 1])]
)
def test_busy_replicas_divide_the_cores(count, busy, expected):
    assert [threads_for(count, busy, rank, free_cpus=count) for rank in range(busy)] == expected


def test_a_lone_replica_leaves_the_cores_that_other_processes_use():
    assert [threads_for(8, 1, 0, free) for free in (7.9, 5.0, -0.2)] == [8, 5, 1]


def stay_busy(path, ready):
    board = Board(path)
    board.announce(time.monotonic() + cores.HEARTBEAT_S)
    ready.set()
    time.sleep(60)


def test_a_replica_gives_way_to_a_busy_neighbour_and_takes_its_cores_back_when_that_falls_silent(tmp_path, monkeypatch):
    used, context = [], multiprocessing.get_context("fork")
    monkeypatch.setattr(machine, "cores", lambda: 6)
    monkeypatch.setattr(cores.Load, "free_cpus", lambda *_: 6)
    monkeypatch.setattr(CoreShare, "_use", lambda _, threads: used.append(threads))
    monkeypatch.setattr(cores, "HEARTBEAT_S", 600)
    shares = CoreShare(None, tmp_path / "board"), CoreShare(5, tmp_path / "fixed")

    def work(share):
        with share.working():
            pass

    work(shares[0])
    (neighbour := context.Process(target=stay_busy, args=(tmp_path / "board", ready := context.Event()))).start()
    try:
        assert ready.wait(60)
        work(shares[0])
    finally:
        neighbour.kill()
    monkeypatch.setattr(cores, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 601))
    work(shares[0])
    work(shares[1])
    assert used == [6, 3, 6, 5]


def test_a_containers_quota_limits_the_threads(tmp_path, monkeypatch):
    (quota := tmp_path / "cpu.max").write_text("100000 100000\n")
    cgroup, exists, real_open = "/sys/fs/cgroup/cpu.max", machine.os.path.exists, open
    monkeypatch.setattr("os.path.exists", lambda path: path == cgroup or exists(path))
    monkeypatch.setattr("builtins.open", lambda path, *a, **k: real_open(quota if path == cgroup else path, *a, **k))
    monkeypatch.setattr(torch, "set_num_threads", (threads := []).append)
    machine.claim()
    assert threads == [1]
