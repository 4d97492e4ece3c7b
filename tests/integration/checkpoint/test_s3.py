"""Checkpoints on a real S3 server: every test of stores, and what only a network can do."""

import contextlib
import os
import secrets
import subprocess
import time

import pytest
import torch
from torch import nn

import paceline
from paceline import Checkpoints, urls
from paceline.urls import Url
from tests.checkpoint import states
from tests.checkpoint.losing import LOST_IN, Script, assert_resumes, lose
from tests.checkpoint.test_export import export
from tests.checkpoint.test_stores import *  # noqa: F403
from tests.checkpoint.test_stores import file_of, flip, held, loaded
from tests.harness import run
from tests.integration.checkpoint import s3
from tests.integration.checkpoint.test_scripts import LAUNCHERS

MB = 2**20


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        server = s3.Server(tmp_path_factory.mktemp("s3"))
        for name, value in s3.variables(server.port).items():
            patch.setenv(name, value)
        server.start()
        try:
            server.wait_until_ready()
            yield server
        finally:
            server.close()


@pytest.fixture
def root(server):
    s3.use(server.port)
    return Url(f"s3://{s3.BUCKET}/{secrets.token_hex(4)}/run")


@pytest.fixture
def relay(server):
    with contextlib.closing(s3.Relay(server)) as relay:
        yield relay


@pytest.fixture
def alone():
    return paceline.init()


def wide(world, port, seed, strategy):
    """24 MB of weights."""
    s3.use(port)
    paceline.seed(world, seed)
    model = nn.Sequential(nn.Linear(2048, 2048), nn.Linear(2048, 1024), nn.Linear(1024, 1))
    return paceline.Engine(world, model, strategy=strategy)


def test_each_rank_moves_only_its_share_and_each_byte_is_read_once(root, relay):
    def saving(world, port):
        states.save(world, root.text, engine=(engine := wide(world, port, 0, paceline.FSDP())))
        return engine.weights()

    def loading(world, port, source):
        engine = wide(world, port, 1, paceline.FSDP())
        if source is None:
            assert states.load(world, root.text, engine=engine) == (0, [])
        else:
            engine.load_weights(source.text)
        return engine.weights()

    weights = run(2, saving, relay.port)[0]
    size = sum(one.nbytes for one in weights.values())
    assert size < relay.uploaded < 1.02 * size
    shares = [file_of(root, 0, f"tensors-0000{rank}.safetensors").size() for rank in (0, 1)]
    assert max(shares) < 0.51 * size
    assert export(root, root.parent / "out") == 0
    cases = [
        (1, None, 1.02),
        (2, None, 1.02),
        (3, None, 1.15),
        (2, root, 1.02),
        (3, root.parent / "out", 1.02),
    ]
    for processes, source, most in cases:  # Three ranks share the blocks at their shards' edges.
        relay.downloaded = 0
        found = run(processes, loading, relay.port, source)[0]
        torch.testing.assert_close(found, weights, rtol=0, atol=0)
        assert size < relay.downloaded < most * size


def test_damage_that_one_rank_finds_sends_all_to_the_older_step(root, server):
    def saving(world):
        for step in (1, 2):
            states.save(world, root.text, step, engine=wide(world, port, step, paceline.FSDP()))
        return wide(world, port, 1, paceline.DDP()).weights()

    def loading(world):
        engine = wide(world, port, 3, paceline.FSDP())
        with pytest.raises(ValueError, match=r"tensors-00001\.safetensors does not match"):
            engine.load_weights(root.text)
        return states.load(world, root.text, engine=engine)[0], engine.weights()

    port = server.port
    expected = run(2, saving)[0]
    flip(file_of(root, 2, "tensors-00001.safetensors"), 9 * MB)
    (first, weights), (second, _) = run(2, loading)
    assert (first, second) == (1, 1)
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("no keys", "AWS_ACCESS_KEY_ID"),
        ("wrong keys", "The store refuses this job"),
        ("no bucket", "There is no bucket 'typo'"),
        ("no server", "The store has failed for 1 s"),
    ],
)
def test_a_store_that_cannot_work_is_refused_at_the_start(
    alone, root, relay, monkeypatch, fault, words
):
    monkeypatch.setattr(urls, "FIRST_PATIENCE_SECONDS", 1)
    s3.use(relay.port)
    if fault == "no keys":
        del os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
    elif fault == "wrong keys":
        os.environ["AWS_SECRET_ACCESS_KEY"] = "another"
    elif fault == "no server":
        relay.stop_listening()
    url = "s3://typo/run" if fault == "no bucket" else root.text
    with pytest.raises(OSError, match=words):
        Checkpoints(alone, url, {})
    with pytest.raises(OSError, match=words):
        paceline.Engine(alone, nn.Linear(1, 1)).load_weights(url)


def test_an_upload_that_fails_leaves_no_object(root):
    def fill(file):
        file.write(b"half")
        raise ValueError("no more")

    with pytest.raises(ValueError, match="no more"):
        (root / "file").write(fill)
    assert not (root / "file").exists()


def test_a_broken_connection_is_retried_in_a_file_of_several_parts(alone, root, relay):
    s3.use(relay.port)
    values = torch.arange(8 * MB)
    checkpoints = Checkpoints(alone, root.text, {"it": (holder := states.Holder(values))})
    relay.stall_after(55 * MB)
    checkpoints.save(1)  # It returns although the upload cannot finish yet.
    assert relay.stalled.wait(120)
    relay.cut()
    holder.state = None
    assert checkpoints.load() == 1
    assert torch.equal(holder.state, values)


SCRIPT = """
import sys, torch, paceline
from paceline.checkpoint.storage import lease

lease.BEAT_SECONDS = 0.5
world = paceline.init(device="cpu")
model = torch.nn.Sequential(*(torch.nn.Linear(1024, 512, bias=False) for _ in range(2)))
checkpoints = paceline.Checkpoints(world, sys.argv[1], {"model": model}, keep=1)
last = checkpoints.load() or 0
for step in range(last + 1, int(sys.argv[2]) + 1):
    for parameter in model.parameters():
        torch.nn.init.constant_(parameter, step)
    checkpoints.save(step)
"""


def started(folder, launcher, port, *arguments):
    (folder / "script.py").write_text(SCRIPT)
    words = [*LAUNCHERS[launcher], "script.py", *map(str, arguments)]
    return subprocess.Popen(words, cwd=folder, env=os.environ | s3.variables(port))


def whole_step(world, root):
    model = nn.Sequential(*(nn.Linear(1024, 512, bias=False) for _ in range(2)))
    step, _ = states.load(world, root.text, model=model)
    assert all((one == step).all() for one in model.parameters())
    return step


def test_kills_during_uploads_lose_only_that_save(alone, root, relay, tmp_path):
    """A save is 4 MB. The last run ends without `wait`, and its upload still finishes."""
    for megabytes, expected in ((5, 1), (7.9, 2)):
        relay.stall_after(megabytes * MB)
        job = started(tmp_path, "paceline", relay.port, root, 99)
        try:
            assert relay.stalled.wait(120)
        finally:
            job.kill()
            job.wait()
        time.sleep(1)  # Its processes end after it.
        relay.cut()
        assert whole_step(alone, root) == expected
    job = started(tmp_path, "python", relay.port, root, 3)
    try:
        assert job.wait(120) == 0
    finally:
        job.kill()
    assert whole_step(alone, root) == 3
    assert [name.partition(".")[0] for name in held(root)] == ["step-00000003"]
    assert [one.read_bytes() for one in root.glob(".paceline.lease/*")] == [b"released\n"]


def test_the_survivors_of_a_lost_rank_save_to_the_store(root, server, tmp_path):
    script, variables = Script(url=root.text, saves=(1,)), s3.variables(server.port)
    output = lose(tmp_path, script, "loss 0", **variables)
    assert f"saved step {LOST_IN - 1} to {root}" in output, output
    run(1, lambda world, port: s3.use(port), server.port)
    assert_resumes(tmp_path, script, LOST_IN - 1)


def test_a_server_that_goes_away_fails_a_save_and_one_that_returns_does_not(
    alone, root, server, monkeypatch
):
    checkpoints = Checkpoints(
        alone, root.text, {"it": (holder := states.Holder(states.numbered(1)))}, keep=1
    )
    checkpoints.save(1)
    checkpoints.wait()
    server.kill()
    try:
        with monkeypatch.context() as patch:
            patch.setattr(urls, "PATIENCE_SECONDS", 1)
            checkpoints.save(2)
            with pytest.raises(OSError, match=r"Step 2 was not saved.*has failed for 1 s"):
                checkpoints.wait()
            with pytest.raises(OSError, match="has failed for 1 s"):
                checkpoints.load()  # Not None, which would start the run again.
        holder.state = states.numbered(3)
        checkpoints.save(3)
    finally:
        server.start()
    checkpoints.wait()
    assert loaded(alone, root) == (3, 3, [])
    assert held(root) == ["step-00000003.1"]
