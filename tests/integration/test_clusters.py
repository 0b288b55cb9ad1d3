"""GPU, launcher and multi-rank behavior, as far as it can be tested on one CPU machine."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import xarray

import fitlight
from fitlight import FitlightError
from fitlight.__main__ import main
from fitlight.core import openmp
from fitlight.core.series import Series
from tests.support.fake_cuda import CUDA, FakeCudaMode, is_on_device
from tests.support.helpers import (
    assert_close,
    make_binary_fit,
    make_explainer,
    make_random_generator,
    make_recurrent_model,
    run_python,
)

SMALL_RUN = [
    "--config=fit_state.yaml",
    "--data.n_series=20",
    "--data.n_steps=12",
    "--trainer.enable_progress_bar=false",
]
SINGLE_RANK_TRAINING_SCRIPT = """
import torch, fitlight
torch.distributed.init_process_group("gloo")
if torch.distributed.get_rank():
    print(fitlight.fit_generator(torch.randn(100, 6, 2), measured="all", max_epochs=2, hidden_size=4).epochs)
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""
SLOW_RANK_AND_FAILED_MERGE_SCRIPT = """
import datetime, pathlib, time, torch, fitlight, pytorch_lightning as pl
from unittest import mock
class DelayRankOne(pl.Callback):
    def on_predict_batch_end(self, trainer, *_):
        time.sleep(7 * trainer.global_rank)
mock.patch("fitlight.results.storage.shard_directory.merge_shards", side_effect=OSError("the merge failed")).start()
x = torch.ones(4, 3, 2).cumsum(1)
background = fitlight.Background(x, measured="all")
explainer = fitlight.Occlusion(lambda x: x[:, -1, 0], background, task="binary", output="logits")
strategy = pl.strategies.DDPStrategy(timeout=datetime.timedelta(seconds=5))
callbacks = [DelayRankOne(), fitlight.ScoresWriter("s.h5")]
trainer = pl.Trainer(accelerator="cpu", devices=2, strategy=strategy, logger=False, callbacks=callbacks)
try:
    trainer.predict(fitlight.ExplainModule(explainer, why=False), torch.utils.data.DataLoader(list(zip(x, x > 0)), 2))
except Exception as error:
    pathlib.Path(f"{trainer.global_rank}.txt").write_text(str(error))
while len(list(pathlib.Path().glob("*.txt"))) < 2:  # Stay alive, so that no rank detects the failure by an exit.
    time.sleep(0.1)
"""


def run_on_two_ranks(script):
    """Run the source code `script` under torchrun, and return the completed process."""
    Path("script.py").write_text(script)
    launcher_options = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    return run_python("-m", "torch.distributed.run", *launcher_options, "script.py")


def get_precision_settings():
    cudnn = torch.backends.cudnn
    matmul = torch.backends.cuda.matmul
    return (
        cudnn.rnn.fp32_precision,
        cudnn.conv.fp32_precision,
        matmul.fp32_precision,
        cudnn.allow_tf32,
        matmul.allow_tf32,
    )


@pytest.mark.parametrize("matmul_precision", ["highest", "high"])
def test_tf32_is_disabled_only_during_model_calls(matmul_precision):
    observed_settings = set()

    def record_settings(x):
        observed_settings.add(get_precision_settings())
        return x[:, -1, 0]

    torch.set_float32_matmul_precision(matmul_precision)
    try:
        original_settings = get_precision_settings()
        assert original_settings[0] == "tf32"
        explainer = make_binary_fit(record_settings, make_random_generator())
        explainer.explain(torch.randn(3, 5, 4), measured="all", why=True)
        assert observed_settings == {("ieee", "ieee", "ieee", False, False)}
        assert get_precision_settings() == original_settings
    finally:
        torch.set_float32_matmul_precision("highest")


def test_model_without_weights_receives_cpu_batches():
    x = torch.randn(3, 5, 4)
    weights = torch.randn(4)
    explainer = make_explainer("occlusion", lambda x: x[:, -1] @ weights, x, by_prefix=True, memory_mb=64)
    with FakeCudaMode():
        output = fitlight.ExplainModule(explainer, why=False).predict_step(Series.from_arrays(x, "all").to(CUDA))
    assert_close(output.explanation.scores, explainer.attribute(x, measured="all"))


def test_user_model_returns_to_original_device():
    model = make_recurrent_model()
    generator = make_random_generator()
    with FakeCudaMode():
        module = fitlight.ExplainModule(make_binary_fit(model.to(CUDA), generator))
        assert all(map(is_on_device, module.cpu().parameters()))


def test_mps_device_is_rejected():
    module = fitlight.ExplainModule(make_binary_fit(make_recurrent_model(), make_random_generator()))
    module.trainer = SimpleNamespace(strategy=SimpleNamespace(root_device=torch.device("mps")))
    with pytest.raises(FitlightError, match="Apple's GPU"):
        module.setup("predict")


def test_fit_generator_runs_on_one_rank_under_launcher():
    process = run_on_two_ranks(SINGLE_RANK_TRAINING_SCRIPT)
    assert process.returncode == 0, process.stderr
    assert process.stdout.split() == ["2"]


@pytest.fixture(scope="module")
def shared_log_directory(tmp_path_factory):
    """Return a root directory for logs, so that the models are trained only once."""
    return tmp_path_factory.mktemp("logs")


def run_with_one_and_two_ranks(command, strategy, suffix, log_directory):
    """Run `command` in this process and then under `strategy`, and return the two output paths."""
    command = [*command, *SMALL_RUN, f"--trainer.default_root_dir={log_directory}"]
    single_rank_output = Path(f"single_rank{suffix}")
    two_rank_output = Path(f"two_ranks{suffix}")
    main([*command, f"--output={single_rank_output}"])
    ddp_options = ["--trainer.accelerator=cpu", "--trainer.devices=2", f"--trainer.strategy={strategy}"]
    process = run_python("-m", "fitlight", *command, *ddp_options, f"--output={two_rank_output}")
    assert process.returncode == 0, process.stderr
    assert two_rank_output.name in process.stdout
    assert not list(Path().glob(".*.shards"))
    return single_rank_output, two_rank_output


@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_fork"])
def test_predict_in_child_processes_matches_single_rank(strategy, shared_log_directory):
    outputs = run_with_one_and_two_ranks(["predict", "--figures", "0"], strategy, ".h5", shared_log_directory)
    expected, actual = map(xarray.load_dataset, outputs)
    xarray.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5)


def read_faithfulness(path):
    return json.loads(path.read_text())["methods"]["occlusion"]["figures"]["faithfulness/top"]["value"]


@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_fork"])
def test_evaluate_in_child_processes_matches_single_rank(strategy, shared_log_directory):
    outputs = run_with_one_and_two_ranks(["evaluate", "--method", "occlusion"], strategy, ".json", shared_log_directory)
    expected, actual = map(read_faithfulness, outputs)
    assert actual == pytest.approx(expected, abs=1e-5)


def test_merge_failure_reaches_rank_slower_than_group_timeout():
    run_on_two_ranks(SLOW_RANK_AND_FAILED_MERGE_SCRIPT)
    assert "the merge failed" in Path("0.txt").read_text()
    assert "another process" in Path("1.txt").read_text()


def configure_openmp(environment, has_idle_cores):
    """Return the names of the variables in `environment` after the OpenMP wait policy has been configured."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(openmp, openmp._are_cores_idle.__name__, lambda: has_idle_cores)
        patch.setattr(os, "environ", environment)
        openmp.configure_wait_policy()
    return list(environment)


@pytest.mark.parametrize(("has_idle_cores", "expected"), [(True, "GOMP_SPINCOUNT"), (False, "OMP_WAIT_POLICY")])
def test_openmp_threads_spin_only_on_idle_machine(has_idle_cores, expected):
    assert configure_openmp({}, has_idle_cores) == [expected]


@pytest.mark.parametrize("has_idle_cores", [True, False])
def test_explicit_openmp_wait_policy_is_preserved(has_idle_cores):
    environment = {"OMP_WAIT_POLICY": "ACTIVE"}
    assert configure_openmp(environment, has_idle_cores) == ["OMP_WAIT_POLICY"]
    assert environment["OMP_WAIT_POLICY"] == "ACTIVE"
