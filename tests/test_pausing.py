"""Stopping an engine between its steps: one rank's lock, and then all ranks of a busy server."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from serving import wait_for

from moecheck.agent_client import transport
from moecheck.agents import server, vllm
from moecheck.agents.step_lock import StepLock
from moecheck.errors import NoVerdict

ROWS = torch.ones(3, 64)


def work_once(lock, done):
    def work():
        with lock.working():
            done.append(True)

    (thread := threading.Thread(target=work, daemon=True)).start()
    return thread


def test_a_hold_lets_one_more_piece_through_only_when_asked():
    lock, done = StepLock(), []
    with lock.held():
        threads = [work_once(lock, done) for _ in range(2)]
        wait_for(lambda: lock._waiting == 2)
        assert lock.wait_until_stopped(60) and not done
        assert lock.wait_until_stopped(60, one_more=True) and len(done) == 1
    for thread in threads:
        thread.join(60)
    assert len(done) == 2


def test_leave_for_one_more_piece_is_not_kept_for_an_engine_that_comes_later():
    lock, done = StepLock(), []
    with lock.held():
        assert lock.wait_until_stopped(60, one_more=True)
        work_once(lock, done)
        wait_for(lambda: lock._waiting or done)
        assert not done


def test_the_engine_stays_stopped_until_the_last_hold_ends():
    lock, done = StepLock(), []
    with lock.held():
        with lock.stopped():
            thread = work_once(lock, done)
            wait_for(lambda: lock._waiting or done)
        assert lock.wait_until_stopped(60) and not done
    thread.join(60)
    assert done


def test_an_engine_at_work_has_not_stopped_and_may_take_its_lock_again():
    lock = StepLock()
    with lock.working(), lock.held():
        with lock.working():
            assert not lock.wait_until_stopped(0)
        assert not lock.wait_until_stopped(0)
    assert lock.wait_until_stopped(0)


def test_a_step_that_raises_gives_up_the_lock():
    lock = StepLock()
    with pytest.raises(RuntimeError), lock.working():
        raise RuntimeError
    assert lock.wait_until_stopped(0)


def test_vllm_is_not_stopped_between_a_forward_pass_and_its_sampling(monkeypatch):
    class Worker:
        def sample_tokens(self):
            return "sampled"

        def execute_dummy_batch(self):
            return None

    def call(name):
        return vllm._method_of_worker(agent, lambda *_: getattr(wrapper.worker, name), wrapper, name)()

    def execute(tokens, output):
        vllm._execute_model(agent, lambda *_: output, wrapper, SimpleNamespace(total_num_scheduled_tokens=tokens))

    agent, wrapper = server.AgentServer(None), SimpleNamespace(worker=Worker())
    monkeypatch.setattr(agent, "open", lambda _: None)
    execute(0, "empty")
    call("execute_dummy_batch")
    execute(5, None)
    with ThreadPoolExecutor(1) as engine, agent.step_lock.held():
        assert not agent.step_lock.wait_until_stopped(0)
        assert engine.submit(call, "sample_tokens").result(60) == "sampled"
        assert agent.step_lock.wait_until_stopped(0) and agent.step_lock.steps == 2


def steps_of(replica):
    return [agent.step_lock.steps for agent in replica.agents]


@contextmanager
def busy(replica):
    """Each rank goes from step to step by itself, and meets the others only in a collective."""
    is_done = threading.Event()

    def run(rank):
        while True:
            with replica.agents[rank].step(rank):
                if any(replica.group.gather(rank, is_done.is_set())):
                    return

    running = [engine.submit(run, rank) for rank, engine in enumerate(replica.engines)]
    try:
        yield
    finally:
        is_done.set()
    assert [future.result(60) for future in running] == [None] * len(running)


@pytest.mark.parametrize("pauses", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_busy_replicas_make_no_step_in_a_pause_and_go_on_after_it(deploy, pauses):
    first, second = deploy(tp=2, name="a"), deploy(tp=4, name="b")
    ranks = deploy.connect()
    with busy(first), busy(second):
        for _ in range(pauses):
            with ranks.paused() as count:
                before = steps_of(first), steps_of(second)
                ranks.ask(ranks.all, "block", {"hidden_states": ROWS}, layer=0, row_counts=[len(ROWS)])
                assert (steps_of(first), steps_of(second)) == before
            assert [len(set(steps)) for steps in before] == [1, 1] and count == before[0][0] + before[1][0]
            wait_for(lambda before=before: steps_of(first) > before[0] and steps_of(second) > before[1])


@pytest.mark.parametrize("has_collective", [True, False])
def test_a_rank_that_stops_a_step_early_is_let_through_that_step(deploy, has_collective):
    def step(rank):
        with replica.agents[rank].step(rank):
            return has_collective and replica.group.gather(rank, None)

    replica, ranks = deploy(tp=2), deploy.connect(timeout=20)
    ranks.ask(ranks.all[1:], "pause")
    for rank, engine in enumerate(replica.engines):
        engine.submit(step, rank)
    wait_for(lambda: steps_of(replica) == [1, 0] and replica.agents[1].step_lock._waiting)
    with ranks.paused() as count:
        assert (count, steps_of(replica)) == (1, [1, 1])


def test_a_step_that_never_ends_gives_no_verdict_and_leaves_no_hold(deploy, monkeypatch):
    replica, ranks = deploy(tp=2), deploy.connect()
    monkeypatch.setattr(transport, "time", SimpleNamespace(monotonic=itertools.count(step=40).__next__))
    with replica.agents[0].step_lock.working(), pytest.raises(NoVerdict, match="did not pause"):
        ranks.steps()
    assert replica.step(0, ROWS).isfinite().all()


def test_a_client_that_dies_in_a_pause_leaves_the_server_running_and_open_to_the_next(deploy):
    replica, ranks = deploy(data_ranks=2), deploy.connect()
    before = replica.step(0, ROWS)
    ranks.ask(ranks.all, "pause")
    ranks.ask(ranks.all, "scale", layer=0, experts=list(range(8)), factor=0.0)
    ranks.close()
    assert deploy.connect().steps() == 1 and torch.allclose(replica.step(0, ROWS), before)


def test_no_step_runs_on_weights_that_a_dead_client_has_changed(deploy, monkeypatch):
    def slow_to_stop(lock):
        """If the hold has ended already, the waiting step gets in first."""
        wait_for(lambda: waiting.done() or lock._holds)
        return stopped(lock)

    replica, ranks = deploy(), deploy.connect()
    before, stopped = replica.step(0, ROWS), StepLock.stopped
    ranks.ask(ranks.all, "pause")
    ranks.ask(ranks.all, "scale", layer=0, experts=list(range(8)), factor=0.0)
    with ThreadPoolExecutor(1) as client:
        waiting = client.submit(replica.step, 0, ROWS)
        wait_for(lambda: replica.agents[0].step_lock._waiting)
        monkeypatch.setattr(StepLock, "stopped", slow_to_stop)
        ranks.close()
    assert torch.allclose(waiting.result(), before)
