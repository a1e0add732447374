"""Runs, sweeps and models in a bucket, on a real S3 server."""

import json
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from conftest import made_up_rows, run_cli
from processes import isolated, kill_tree, started, wait_for
from pyarrow import fs

import raymeta
from raymeta.errors import RaymetaError
from raymeta.runs.folder import Run
from raymeta.storage import lease, mirror, places
from raymeta.storage.addresses import absolute, remote
from raymeta.storage.bucket import Bucket, in_upload_order

LONG = ["outer.steps=300", "checkpoints.every_steps=10"]


def with_s3(test):
    missing = pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS's `weed`")
    return pytest.mark.slow(isolated(missing(test)))


class Server:
    def __init__(self, folder):
        self.folder = folder
        keys = [{"accessKey": "test", "secretKey": "test"}]
        identity = {"name": "test", "credentials": keys, "actions": ["Admin", "Read", "Write"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))

    def start(self):
        flags = "-ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -s3 -s3.config=s3.json"
        flags += " -dir=. -master.volumeSizeLimitMB=100 -volume.max=50 -volume.minFreeSpace=0"
        self.process = subprocess.Popen(
            ["weed", "server", *flags.split()], cwd=self.folder, stderr=subprocess.DEVNULL
        )
        wait_for(self._takes_writes, self.process)

    def _takes_writes(self):
        with suppress(OSError):
            address = {"endpoint_override": "127.0.0.1:8333", "scheme": "http"}
            files = fs.S3FileSystem(**address, allow_bucket_creation=True)
            files.create_dir("bucket")
            with files.open_output_stream("bucket/up") as file:
                file.write(b"up" * 1000)
            return True

    @contextmanager
    def down(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)
            wait_for(self._takes_writes, self.process)


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {
            "ACCESS_KEY_ID": "test",
            "SECRET_ACCESS_KEY": "test",
            "DEFAULT_REGION": "us-east-1",
            "ENDPOINT_URL": "http://127.0.0.1:8333",
            "EC2_METADATA_DISABLED": "true",
        }.items():
            patch.setenv(f"AWS_{name}", value)
        server = Server(tmp_path_factory.mktemp("s3"))
        server.start()
        yield server
        kill_tree(server.process)


@pytest.fixture(scope="module")
def calm(s3, recipe):
    return raymeta.train(recipe, LONG, output="s3://bucket/calm run/")


def has_checkpoint(address):
    return any(name.endswith("manifest.json") for name in Bucket(address).names())


@with_s3
def test_a_run_in_a_bucket_keeps_the_last_checkpoints_and_the_best(calm):
    scores = {record["step"]: record["score"] for record in calm.metrics if "score" in record}
    kept = {290, 300, max(scores, key=scores.get)}
    names = Bucket(calm.address).names()
    assert {int(name[17:25]) for name in names if name.startswith("checkpoints")} == kept
    assert ".lease" not in names
    assert not list(places.cache_folder("uploads").iterdir())
    assert raymeta.load(f"{calm.address}/best").predict(["sales rose"], head="moves")


@with_s3
def test_models_data_and_predictions_may_be_in_a_bucket(calm):
    with places.written("s3://bucket/rows.csv") as draft:
        made_up_rows(12, seed=7).to_csv(draft, index=False)
    adapt = ["adapt", calm.address, "s3://bucket/rows.csv", "--output", "s3://bucket/adapted"]
    assert run_cli(*adapt).returncode == 0
    assert "never overwritten" in run_cli(*adapt).stderr
    predict = ["predict", "s3://bucket/adapted", "s3://bucket/rows.csv", "--output"]
    assert "is the input file" in run_cli(*predict, "s3://bucket/rows.csv").stderr
    assert run_cli(*predict, "s3://bucket/out.csv").returncode == 0
    assert len(places.read_text("s3://bucket", "out.csv").splitlines()) == 13
    with pytest.raises(RaymetaError, match="no bucket 'absent'"):
        raymeta.train("quickstart", output="s3://absent/run")


@with_s3
def test_a_second_run_is_refused_and_a_killed_one_resumes(calm, recipe):
    line = ["train", recipe, *LONG, "--output", "s3://bucket/killed"]
    with started(*line) as process:
        wait_for(lambda: has_checkpoint("s3://bucket/killed"), process)
        with pytest.raises(RaymetaError, match="Another run"), places.held("s3://bucket/killed"):
            pass
    result = run_cli(*line, "--resume")
    assert result.returncode == 0 and "Resuming after step" in result.stderr, result.stderr
    assert Run("s3://bucket/killed").losses == calm.losses
    assert not list(places.cache_folder("uploads").iterdir())


@with_s3
def test_a_lost_bucket_stops_the_run_and_its_checkpoints_stay_whole(s3, calm, recipe):
    line = ["train", recipe, *LONG, "--output", "s3://bucket/cut"]
    with started(*line) as process:
        wait_for(lambda: has_checkpoint("s3://bucket/cut"), process)
        with s3.down():
            errors = process.communicate()[1]
    assert process.returncode == 1 and "Traceback" not in errors
    assert "Cannot use s3://bucket/cut" in errors and "--resume" in errors
    result = run_cli(*line, "--resume")
    assert "Resuming after step" in result.stderr, result.stderr
    assert Run("s3://bucket/cut").losses == calm.losses


@with_s3
def test_a_run_that_lost_its_lease_writes_nothing_more(s3, monkeypatch):
    monkeypatch.setattr(mirror, "_PUSH_SECONDS", 100)
    bucket = Bucket("s3://bucket/taken")
    with pytest.raises(RaymetaError, match="Another run"), places.held(bucket.address) as folder:
        time.sleep(lease.RENEW_SECONDS / 2)
        lease.Lease(bucket)._write()
        (folder.path / "metrics.jsonl").write_text("late")
    assert bucket.names() == [".lease"]


@with_s3
def test_a_sweep_in_a_bucket_gives_a_recipe_that_trains(s3, recipe, tmp_path):
    sweep = {"recipe": recipe, "trials": 2, "search": {"inner.steps": {"choice": [1, 2]}}}
    found = raymeta.tune(sweep, ["workers=1"], output="s3://bucket/sweep")
    assert found.best_recipe == "s3://bucket/sweep/best.yaml"
    run = raymeta.train(found.best_recipe, output=tmp_path)
    assert run.metrics[-1]["score"] == pytest.approx(found.trials.score.max())


def test_addresses():
    assert remote(Path("s3://bucket/a b/")) == remote("S3://bucket//a b") == "s3://bucket/a b"
    assert remote("runs/s3") is None
    assert absolute("../rows.csv", "s3://bucket/jobs") == "s3://bucket/rows.csv"
    for wrong in ("s3://key:secret@bucket/run", "s3://", "gs://bucket/run"):
        with pytest.raises(RaymetaError) as refusal:
            remote(wrong)
        assert "secret@" not in str(refusal.value)


def test_a_manifest_is_uploaded_after_what_it_vouches_for():
    names = ["run.json", "a/manifest.json", "a/state.safetensors", "metrics.jsonl"]
    assert in_upload_order(names)[2:] == ["a/manifest.json", "run.json"]
