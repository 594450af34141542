"""Reconciles one LLMService's children with its spec. It reads the watch cache, and writes only changes."""

import asyncio
import time
from dataclasses import dataclass, replace

import aiohttp

from pagetide_operator.api.v1alpha1.schema import Object
from pagetide_operator.api.v1alpha1.spec import Spec
from pagetide_operator.api.v1alpha1.status import RolloutStatus, Status
from pagetide_operator.controllers.llmservice import commit_pinning, revisions
from pagetide_operator.controllers.llmservice.children import Children
from pagetide_operator.controllers.llmservice.pod_errors import ConditionReason
from pagetide_operator.controllers.llmservice.pods import Pool, Pools
from pagetide_operator.controllers.llmservice.revisions import Revision
from pagetide_operator.controllers.llmservice.rollout import advance_rollout, get_max_unavailable
from pagetide_operator.controllers.llmservice.routing import Routing, get_next_routing
from pagetide_operator.controllers.llmservice.snapshot import Snapshot
from pagetide_operator.kube.client import KubeClient
from pagetide_operator.kube.watch_cache import get_key
from pagetide_operator.manifests import common, pinning, prefill, router, server, storage
from pagetide_operator.settings import Settings

_SCHEDULER_BACKOFF_SECONDS = 10  # How long a pod may stay Pending after capacity is freed.


@dataclass(frozen=True)
class _DesiredState:
    owner: Object
    spec: Spec
    status: Status
    revisions: dict[int, Revision]  # The desired revision and the last ready one, by number.
    rollout: RolloutStatus

    @property
    def active_revision(self) -> Revision:
        return self.revisions[self.rollout.active_revision]

    @property
    def templates(self) -> dict[str, Object]:
        return self.active_revision.templates

    @property
    def has_prefill(self) -> bool:
        return self.spec.router.enabled and prefill.ROLE in self.templates

    def build_deployment(self, pool: Pool, template: Object, **fields: object) -> Object:
        max_unavailable = get_max_unavailable(self.rollout, pool)
        return common.build_deployment(self.owner, pool.role, template, max_unavailable, **fields)


class Reconciler:
    def __init__(
        self, kube: KubeClient, http: aiohttp.ClientSession, settings: Settings, owner: Object
    ) -> None:
        self._kube, self._http, self._settings = kube, http, settings
        self._key = get_key(owner)
        self._children = Children(kube, owner)
        self._last_drain_times = dict.fromkeys(revisions.TEMPLATE_BUILDERS, time.monotonic())
        self._single_node_claims: list[str] = []  # As of the last reconcile.

    async def reconcile(self, owner: Object, spec: Spec, now: str) -> Snapshot:
        errors = self._children.errors
        errors.clear()
        observed = self._get_pools(now)
        if not await self._ensure_client_service(owner, spec, observed):
            # Unreachable replicas would only waste GPUs.
            return Snapshot(owner, error=errors[0], has_client_service=False)
        desired = await self._reconcile_revisions(owner, spec)
        desired = replace(desired, rollout=self._advance_rollout(desired, observed, now))

        routers = await self._reconcile_routers(desired, observed.routers)
        routing = get_next_routing(bool(routers.deployment), observed)
        await self._reconcile_client_service(desired, routing, routers)
        pools = replace(observed, routers=routers)
        if await self._reconcile_cache_claim(desired):
            pools = replace(pools, servers=await self._reconcile_servers(desired, pools.servers, routing))
            pools = replace(pools, prefill=await self._reconcile_prefill(desired, pools))

        self._single_node_claims = await self._list_single_node_claims(desired.templates["server"])
        snapshot = Snapshot(
            owner,
            pools,
            routing=routing,
            rollout=desired.rollout,
            single_node_claims=self._single_node_claims,
        )
        await self._reconcile_commits(desired, snapshot)
        snapshot.error = next(iter(errors), None)
        return snapshot

    def get_snapshot(self, owner: Object, error: ConditionReason | None, now: str) -> Snapshot:
        """Return the cached state, regardless of the spec, with no API call."""
        service = self._children.get("Service")
        routed = bool(service and service["spec"]["selector"] == common.get_selector(owner, "router"))
        return Snapshot(
            owner,
            self._get_pools(now),
            error,
            has_client_service=bool(service),
            routing=Routing(routed=routed),
            rollout=Status.model_validate(owner.get("status", {})).rollout,
            single_node_claims=self._single_node_claims,
        )

    def _get_pools(self, now: str) -> Pools:
        return Pools.from_pods(
            self._kube.cache.list_by_service("Pod", self._key), now, self._get_deployments()
        )

    def _get_deployments(self) -> dict[str, Object]:
        return {
            role: deployment
            for role in revisions.TEMPLATE_BUILDERS
            if (deployment := self._children.get("Deployment", common.get_deployment_suffix(role)))
        }

    async def _ensure_client_service(self, owner: Object, spec: Spec, pools: Pools) -> bool:
        """Create the Service that clients call if it is missing, and return whether it exists."""
        if self._children.get("Service"):
            return True
        routed = get_next_routing(spec.router.enabled, pools).routed
        return bool(await self._children.apply(common.build_client_service(owner, spec, routed=routed)))

    async def _reconcile_revisions(self, owner: Object, spec: Spec) -> _DesiredState:
        """Store the desired revision, retain the last ready one, and delete the rest."""
        status = Status.model_validate(owner.get("status", {}))
        manifests = {manifest["revision"]: manifest for manifest in self._children.list_owned(revisions.KIND)}
        stored = {number: Revision.from_manifest(manifest) for number, manifest in manifests.items()}
        latest = stored[max(stored)] if stored else None
        desired = revisions.get_desired_revision(owner, spec, self._settings, latest)
        if not stored and status.is_spec_applied(owner):
            desired = revisions.adopt_templates(desired, self._get_deployments())
        is_new = desired.number not in stored
        rollout = status.rollout or RolloutStatus(release=desired.number)
        last_ready = rollout.last_ready if rollout.last_ready in stored else None
        if is_new or (desired.number, last_ready) != (rollout.revision, rollout.last_ready):
            rollout = RolloutStatus(release=desired.number, last_ready=last_ready)
        if is_new:
            await self._children.apply(desired.build_manifest(owner))
        retained = ({last_ready: stored[last_ready]} if last_ready else {}) | {desired.number: desired}
        await self._children.delete(*(manifests[number] for number in manifests.keys() - retained.keys()))
        return _DesiredState(owner, spec, status, retained, rollout)

    def _advance_rollout(self, desired: _DesiredState, observed: Pools, now: str) -> RolloutStatus:
        rollout, templates, monotonic_now = desired.rollout, desired.templates, time.monotonic()
        self._last_drain_times |= {pool.role: monotonic_now for pool in observed if pool.draining}
        pools = [observed.servers]
        if desired.spec.router.enabled and observed.routers.deployment:
            pools.append(observed.routers)
        if desired.has_prefill and observed.prefill.desired:  # A pool at zero cannot become ready.
            pools.append(observed.prefill)
        if not all(pool.has_template(templates[pool.role]) for pool in pools):
            return rollout  # The Deployments do not have this revision yet.
        last_ready = desired.revisions[rollout.last_ready].templates if rollout.last_ready else {}
        changed_roles = {role for role, template in templates.items() if template != last_ready.get(role)}
        draining_roles = {
            role
            for role, drain_time in self._last_drain_times.items()
            if monotonic_now - drain_time < _SCHEDULER_BACKOFF_SECONDS
        }
        return advance_rollout(rollout, pools, changed_roles, draining_roles, desired.spec.rollout, now)

    async def _reconcile_routers(self, desired: _DesiredState, pool: Pool) -> Pool:
        """The result has no Deployment if the router is disabled, or a dependency could not be applied."""
        if not desired.spec.router.enabled:
            return replace(pool, deployment={})
        account = await self._kube.get_cached("ServiceAccount", self._key.namespace, "default")
        template = router.with_pull_secrets(desired.templates["router"], account or {})
        dependencies = router.build_dependencies(desired.owner)
        if desired.has_prefill:
            dependencies += prefill.build_dependencies(desired.owner)
        manifest = desired.build_deployment(pool, template, replicas=desired.spec.router.replicas)
        return replace(pool, deployment=await self._children.apply(*dependencies, manifest) or {})

    async def _reconcile_client_service(
        self, desired: _DesiredState, routing: Routing, routers: Pool
    ) -> None:
        """Point the Service at the routers or the servers, and delete the objects that become unused."""
        children, peers = self._children, self._settings.network_peers
        policy = server.build_network_policy(desired.owner, peers or [])
        if peers is None or not routing.routed:
            await children.delete(policy)
        manifest = common.build_client_service(desired.owner, desired.spec, routed=routing.routed)
        service = await children.apply(manifest)
        if not service or service["spec"]["selector"] != manifest["spec"]["selector"]:
            return  # The update was rejected.
        if routing.routed and peers is not None:
            await children.apply(policy)
        if not (routing.routed or desired.spec.router.enabled):
            await children.delete(children.get("Deployment", common.get_deployment_suffix("router")))
            if not (routers.pods or routers.draining):  # A draining router still needs its dependencies.
                await children.delete(*reversed(router.build_dependencies(desired.owner)))

    async def _reconcile_cache_claim(self, desired: _DesiredState) -> bool:
        """Keep the operator's claim for as long as a revision mounts it.

        Return False on a name conflict. The pods must then not be updated, or they would write to a volume
        that the service does not own.
        """
        live = self._children.get("PersistentVolumeClaim", storage.CLAIM_SUFFIX)
        name = self._key.name + storage.CLAIM_SUFFIX
        templates = (revision.templates["server"] for revision in desired.revisions.values())
        cache = desired.spec.cache or self._settings.default_cache
        if not any(name in storage.list_claim_names(template) for template in templates):
            await self._children.delete(live)
        elif cache and not cache.claim_name:
            claim = storage.build_claim(desired.owner, desired.spec, cache, live)
            await self._children.apply(claim)
            return not self._children.has_name_conflict(claim)
        return True

    async def _reconcile_servers(self, desired: _DesiredState, pool: Pool, routing: Routing) -> Pool:
        spec = desired.spec
        template = server.with_behind_router(desired.templates["server"], routing.behind_router)
        manifest = desired.build_deployment(pool, template)
        if not pool.deployment and not spec.autoscaling.enabled and spec.replicas == 0:
            manifest["spec"]["paused"] = True  # Otherwise it starts one pod before it is scaled to zero.
        if not (deployment := await self._children.apply(manifest)):
            return replace(pool, deployment={})
        replicas = deployment["spec"]["replicas"]
        if not pool.deployment and desired.status.replicas:  # Restore the count of a deleted Deployment.
            replicas = desired.status.desired_replicas
        if not spec.autoscaling.enabled:
            if spec.replicas is None:  # An HPA cannot read a scale subresource with no spec.replicas.
                await self._kube.set_replicas(desired.owner, replicas, if_unmodified=True)
            else:
                replicas = spec.replicas
        if replicas != deployment["spec"]["replicas"]:
            deployment = await self._kube.set_replicas(deployment, replicas)
        await self._children.apply(common.build_disruption_budget(desired.owner, "server", "-servers"))
        return replace(pool, deployment=deployment)

    async def _reconcile_prefill(self, desired: _DesiredState, pools: Pools) -> Pool:
        """Only routers can use the pool. Its Services remain for as long as an old pod may resolve them."""
        pool = pools.prefill
        if desired.has_prefill and pools.routers.deployment:
            manifest = desired.build_deployment(pool, desired.templates[prefill.ROLE])
            return replace(pool, deployment=await self._children.apply(manifest) or {})
        await self._children.delete(pool.deployment)
        others = (other for other in (pools.servers, pools.routers) if other.deployment)
        if not (desired.has_prefill or any(other.outdated or other.draining for other in others)):
            await self._children.delete(*prefill.build_dependencies(desired.owner))
        return replace(pool, deployment={})

    async def _list_single_node_claims(self, template: Object) -> list[str]:
        names = []
        for name in storage.list_claim_names(template):
            claim = await self._kube.get_cached("PersistentVolumeClaim", self._key.namespace, name)
            if claim and not {"ReadWriteMany", "ReadOnlyMany"} & set(claim["spec"]["accessModes"]):
                names.append(name)
        return names

    async def _reconcile_commits(self, desired: _DesiredState, snapshot: Snapshot) -> None:
        """A new commit is published only in the next reconcile, after the status has stored it."""
        specs = [revision.spec for revision in desired.revisions.values()]
        snapshot.commits = commit_pinning.select_commits(desired.status.commits or {}, specs)
        mutable = {model for spec in specs for model in pinning.list_mutable_models(spec)}
        pinned = {model: commit for model, commit in snapshot.commits.items() if model in mutable}
        pods = snapshot.pools.servers.pods + snapshot.pools.prefill.pods
        await commit_pinning.publish_commits(self._kube, self._children, desired.owner, pinned, pods)
        active_spec = desired.active_revision.spec
        unpinned = [model for model in pinning.list_mutable_models(active_spec) if model not in pinned]
        starting = commit_pinning.list_starting_pods(pods) if unpinned else []
        snapshot.is_pinning = bool(starting)
        requests = (commit_pinning.fetch_proposal(self._http, pod, unpinned) for pod in starting)
        for proposal in await asyncio.gather(*requests):
            if isinstance(proposal, ConditionReason):
                self._children.errors.append(proposal)
            else:
                snapshot.commits = proposal | snapshot.commits
