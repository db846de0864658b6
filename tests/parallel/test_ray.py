"""Real Ray on loopback, each time in a process of its own."""

import os
import signal

import jax
import pytest

import upix
from parallel.subjects import (
    METHODS,
    HookedMethod,
    digest_result,
    is_first,
    list_workers,
    read_output,
    run_inference,
    start_process,
    wait_until,
)
from parallel.test_external_calls import assert_equals_serial_run, program

Ray = pytest.importorskip("upix_ray").Ray


def use_two_nodes(directory, *methods):
    import ray
    from ray.cluster_utils import Cluster

    from upix_ray.local import restrict_to_loopback

    def record_node(slp, state, request):
        assert os.environ.get("CUDA_VISIBLE_DEVICES") == ""
        assert jax.config.jax_platforms == "cpu"
        node = ray.get_runtime_context().get_node_id()
        is_first(f"{directory}/node {node}")
        wait_until(lambda: sum(name.startswith("node") for name in os.listdir(directory)) == 2)

    def need_a_gpu_and_die_once(slp, state, request):
        assert len(ray.get_gpu_ids()) == 1
        assert os.environ["CUDA_VISIBLE_DEVICES"] == "0"
        if slp.path == (2,) and is_first(f"{directory}/died"):
            os.kill(os.getpid(), signal.SIGKILL)

    def divide(*_):
        return 1 // 0

    with restrict_to_loopback():
        cluster = Cluster()
        try:
            cluster.add_node(num_cpus=1, include_dashboard=False)
            # Ray only counts GPUs, so it takes this one on trust.
            cluster.add_node(num_cpus=1, num_gpus=1)
            expected = digest_result(run_inference("importance"))
            assert (
                digest_result(
                    run_inference(HookedMethod(record_node), executor=Ray(cluster.address))
                )
                == expected
            )
            assert not ray.is_initialized()
            if not methods:
                return

            ray.init(cluster.address)
            assert (
                digest_result(
                    run_inference(HookedMethod(need_a_gpu_and_die_once), executor=Ray(gpus=1))
                )
                == expected
            )
            assert os.path.exists(f"{directory}/died")
            with pytest.raises(ValueError, match="No node"):
                run_inference(executor=Ray(gpus=2))
            with pytest.raises(TimeoutError, match="no resources"):
                run_inference(executor=Ray(gpus=2, workers=1, wait_seconds=0.1))
            for method in methods:
                assert digest_result(run_inference(method, executor="ray")) == digest_result(
                    run_inference(method)
                ), method
            with pytest.raises(ZeroDivisionError) as caught:
                run_inference(HookedMethod(divide), executor="ray")
            assert "in divide" in str(caught.value.__cause__)
            wait_until(lambda: ray.available_resources().get("CPU") == 2)
        finally:
            ray.shutdown()
            cluster.shutdown()


@pytest.mark.parametrize(
    "methods", [[], pytest.param([case.values[0] for case in METHODS], marks=pytest.mark.slow)]
)
def test_a_cluster_of_two_nodes(methods, tmp_path):
    with start_process(use_two_nodes, tmp_path, *methods, HOME=str(tmp_path)) as process:
        read_output(process, 900)
    assert len(list(tmp_path.glob("node *"))) == 2


def use_a_local_ray():
    before, parent = dict(os.environ), os.getpid()

    def inspect(slp, state, request):
        assert os.environ.get("http_proxy") == before.get("http_proxy")
        for process in list_workers(parent):
            for link in process.net_connections():
                for end in filter(None, (link.laddr, link.raddr)):
                    assert end.ip.removeprefix("::ffff:") in ("127.0.0.1", "::1"), link

    assert digest_result(
        run_inference(HookedMethod(inspect), executor=Ray(workers=1))
    ) == digest_result(run_inference("importance"))
    assert os.environ.get("http_proxy") == before.get("http_proxy")

    def simulate(x):
        assert os.getpid() != parent
        return -(x**2) / 2

    result = upix.infer(program(simulate), executor=Ray(workers=2), tolerance=0.05)
    assert_equals_serial_run(result)
    wait_until(lambda: not list_workers())
    print("done")


@pytest.mark.slow
def test_a_local_ray_keeps_to_loopback_and_ends_with_the_run(tmp_path):
    with start_process(use_a_local_ray, HOME=str(tmp_path)) as process:
        assert read_output(process)[-1] == "done"


def test_ray_cannot_reach_for_cloud_metadata(monkeypatch):
    from ray._common.usage.usage_lib import get_cloud_from_metadata_requests

    from upix_ray.local import restrict_to_loopback

    for name in ("getaddrinfo", "gethostbyname", "socket.connect"):
        monkeypatch.setattr(f"socket.{name}", lambda *_, **__: pytest.fail("used the network"))
    with restrict_to_loopback():
        assert get_cloud_from_metadata_requests() == "unknown"


@pytest.mark.parametrize("settings", [{"workers": 0}, {"gpus": -1}, {"cpus": 0}, {"cpus": "all"}])
def test_bad_settings_are_refused(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        Ray(**settings)
