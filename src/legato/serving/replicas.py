"""Serving with a replica on each GPU of a Ray cluster. Ray Serve routes to them and restarts them.

This process is the HTTP server, as it is without Ray. Serve's own proxy is not used: it reads a
body of any size into memory before the key or a limit is checked, and its address is the whole
cluster's to choose.
"""

import contextlib
import dataclasses
import logging
import secrets
import signal
import threading
from collections.abc import Iterator
from typing import Any

import ray
from ray import serve as ray_serve
from ray.serve.exceptions import RayServeException
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from starlette.middleware import Middleware

import legato as lg
from legato.serving import server
from legato.serving.catalog import Catalog
from legato.serving.cluster import Layout, connect, for_workers, gave_up, lay_out
from legato.serving.errors import log
from legato.serving.relay import Forward, Link, Relay, Replica
from legato.serving.service import Service
from legato.serving.settings import Settings

# How often Serve asks after each replica, and we ask Serve. A dead one is replaced no sooner.
_CHECK_SECONDS = 1
# How often each replica may die as it starts, before the command gives up.
_MAX_TRIES = 3
_SIGNALS = signal.SIGINT, signal.SIGTERM


class _RemoteCatalog(Catalog):
    """The models are in the replicas. It is warm while any of those is."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.reported: list[dict[str, Any]] = []

    def load(self) -> None:
        self.is_warm = True

    def entries(self) -> list[dict[str, Any]]:
        return self.reported


def serve(settings: Settings, address: str, workers: int | None) -> None:
    """Until a signal stops it. It answers `/health` while the replicas warm up."""
    server.require_safe(settings)
    if address.startswith("ray://"):
        raise lg.ArgumentError(
            "Ray Client cannot stream answers; run this on a node of the cluster, with --ray auto"
        )
    server.log_to_standard_error()
    listener, service = server.listen(settings.host, settings.port), Service(settings)
    service.catalog = catalog = _RemoteCatalog(settings)
    url = server.url(settings.host, listener.getsockname()[1])
    front, failures, ended = server.Server(service), list[Exception](), threading.Event()
    with _cluster(address, front):
        layout = lay_out(ray.cluster_resources(), settings.device, workers)
        link = Link(service, _start_relay(settings))
        app: Any = front.config.app
        app.user_middleware.append(Middleware(Forward, link))

        def keep() -> None:
            try:
                with _application(link, layout, is_our_cluster=address == "local") as name:
                    _watch(link, catalog, name, layout.count, url, ended)
            except Exception as error:
                failures.append(error)
                front.should_exit = True

        log.info("listening at %s while the models warm up", url)
        keeping = threading.Thread(target=keep, name="legato-replicas")
        keeping.start()
        try:
            front.run([listener])
        finally:
            ended.set()
            keeping.join()
        for failure in failures:
            raise failure


@contextlib.contextmanager
def _cluster(address: str, front: server.Server) -> Iterator[None]:
    try:
        connect(address)
        # Ray's handler would exit at once, and leave the application behind.
        for number in _SIGNALS:
            signal.signal(number, front.handle_exit)
        # Its lines would stand among ours. What matters of them is reported by `_watch`.
        logging.getLogger("ray.serve").disabled = True
        yield
    except (ray.exceptions.RayError, RayServeException) as error:
        raise gave_up(error) from error
    finally:
        ray.shutdown()


def _start_relay(settings: Settings) -> Any:
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
    # Each request may have a call that puts and one that takes, and more must get through.
    calls = 4 * (settings.limits.requests + settings.limits.sessions) + 1000
    options = {"max_concurrency": calls, "max_restarts": -1, "scheduling_strategy": here}
    return ray.remote(num_cpus=0, **options)(Relay).remote()


@contextlib.contextmanager
def _application(link: Link, layout: Layout, is_our_cluster: bool) -> Iterator[str]:
    """Its name, while it is deployed."""
    settings, name = link.service.settings, f"legato-{secrets.token_hex(4)}"
    # The limits are kept here. A replica may still be ending work whose place has been given away.
    limits = settings.limits
    limits = dataclasses.replace(limits, requests=2 * limits.requests, sessions=2 * limits.sessions)
    models = {key: for_workers(source) for key, source in settings.models.items()}
    settings = dataclasses.replace(
        settings, models=models, api_key=None, device=layout.device, limits=limits
    )
    deployment = ray_serve.deployment(
        num_replicas=layout.count,
        ray_actor_options={"num_cpus": 0} | layout.needs,
        # Any one replica can take all that is let in, so nothing waits in Ray's queue.
        max_ongoing_requests=limits.requests + limits.sessions,
        health_check_period_s=_CHECK_SECONDS,
        # By the time that it is removed, no client is left.
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=2,
        logging_config={"enable_access_log": False},
    )(Replica)
    was_running = bool((found := ray_serve.status()).applications or found.proxies)
    ray_serve.start(proxy_location="Disabled")
    try:
        target = ray_serve.RunTarget(deployment.bind(settings, link.relay), name, route_prefix=None)
        (handle,) = ray_serve.run_many([target], wait_for_applications_running=False)
        link.handle = handle.options(stream=True)
        log.info("starting %d replicas on %s, as %s", layout.count, layout.device, name)
        yield name
    finally:
        if not is_our_cluster:
            ray_serve.delete(name)
            # If it stayed as we started it, the next application would get no proxy.
            if not was_running and not ray_serve.status().applications:
                ray_serve.shutdown()


def _watch(
    link: Link, catalog: _RemoteCatalog, name: str, count: int, url: str, ended: threading.Event
) -> None:
    """Until all replicas have been ready a failure is the command's. After that it is logged."""
    is_ready, begun, running = False, 0, count
    while not ended.wait(_CHECK_SECONDS if is_ready else _CHECK_SECONDS / 4):
        status = ray_serve.status().applications.get(name)
        if status is None:
            raise lg.DeviceError(f"the application {name} was removed from the Ray cluster")
        now = sum(x.replica_states.get("RUNNING", 0) for x in status.deployments.values())
        starts = ray.get(link.relay.starts.options(max_task_retries=-1).remote())
        catalog.reported, begun = starts.entries or catalog.reported, begun + starts.begun
        if is_ready:
            for problem in starts.failures:
                log.error("a replica failed to start: %s", problem)
            if now != running:
                log.info("%d of %d replicas are running", now, count)
            running, catalog.is_warm = now, now > 0
        elif starts.failures:
            raise lg.Error(starts.failures[0])
        elif begun > _MAX_TRIES * count:
            raise lg.DeviceError("Ray's replicas keep dying as they load the models")
        elif status.status == "DEPLOY_FAILED":
            raise gave_up("".join(x.message for x in status.deployments.values()) or status.message)
        elif now == count:
            server.warm_up(link.service)
            log.info("ready at %s", url)
            is_ready = True
