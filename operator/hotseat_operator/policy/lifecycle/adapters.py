"""Which adapters each of a model's replicas is given, and what the model's status says of them.

The first replica that has an adapter ready fixes its commit, and all replicas are then given that commit.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from hotseat_engine import contract
from hotseat_engine.contract import AdapterReport, Adapters, AdapterState, Problem, Report
from hotseat_operator.api.engine_flags import adapter_claim, adapter_source
from hotseat_operator.api.model_deployment import PENDING, Adapter, AdapterStatus, ModelDeployment, Spec
from hotseat_operator.policy.lifecycle.inputs import adapter_inputs
from hotseat_operator.policy.lifecycle.status import LONGEST_ADAPTER_MESSAGE

_TOO_OLD = Problem(
    "EngineTooOld",
    "the model's engine is of a release that has no adapters. Use this release's engine image.",
)
# How far one replica is with one adapter, or why it has failed. None means that it is not at work on it.
_Outcome = AdapterState | Problem | None


@dataclass(frozen=True)
class Host:
    """A replica, as far as its adapters are concerned."""

    name: str
    report: Report | None
    ready: bool
    # What it was last given, or None if this operator has given it nothing yet.
    ordered: Adapters | None
    # It runs an earlier spec, perhaps with other weights, so it keeps the adapters that it has.
    outdated: bool
    # The adapters' claims that it mounts.
    claims: frozenset[str]
    # See `Adapters.room`.
    room: int | None
    # If it runs the last working revision, it starts with the adapters of that. They go by name.
    inherited: Mapping[str, contract.Adapter] = field(default_factory=dict)


@dataclass(frozen=True)
class AdapterPlan:
    # What each replica is to have. One that is left out stays as it is.
    orders: dict[str, Adapters]
    statuses: list[AdapterStatus]
    # For each replica, the adapters that it cannot serve.
    unready: dict[str, list[str]]


@dataclass(frozen=True)
class _Wanted:
    """One adapter of the spec. One that is given in `args` has no order, since its engines know it."""

    order: contract.Adapter | None = None
    inputs: str = ""
    commit: str | None = None
    claim: str | None = None

    def is_within_reach_of(self, host: Host) -> bool:
        return self.claim is None or self.claim in host.claims


def plan_adapters(
    model: ModelDeployment, hosts: Sequence[Host], unusable: Mapping[str, Problem]
) -> AdapterPlan:
    """`unusable` says, for each claim that no replica can mount, why not."""
    reports = [_reported(host) for host in hosts]
    wanted = _wanted(model, reports)
    statuses, unready = [], {host.name: list[str]() for host in hosts}
    still_served = {host.name: _last_served(model, host.name) for host in hosts if host.report is None}
    for name, adapter in wanted.items():
        outcomes: list[_Outcome] = [unusable.get(adapter.claim)] if adapter.claim else []
        for host, reported in zip(hosts, reports, strict=True):
            outcome = _outcome(host, adapter, reported.get(name))
            if outcome != AdapterState.READY:
                if (name, adapter.inputs) not in still_served.get(host.name, ()):
                    unready[host.name].append(name)
            elif not host.ready:
                outcome = AdapterState.LOADING
            outcomes.append(outcome)
        statuses.append(_status(name, adapter, outcomes))
    orders = {host.name: order for host in hosts if (order := _order(model, host, wanted)) is not None}
    return AdapterPlan(orders, statuses, unready)


def order_for(spec: Spec, adapter: Adapter) -> contract.Adapter:
    return contract.Adapter(adapter.name, adapter_source(spec, adapter), adapter.revision)


def without_unusable(model: ModelDeployment, unusable: Mapping[str, Problem]) -> ModelDeployment:
    """The model as its replicas run it: without the adapters whose claims would keep a Pod from starting."""
    if not unusable:
        return model
    spec = model.spec
    usable = [adapter for adapter in spec.adapters if adapter_claim(spec, adapter) not in unusable]
    return model.model_copy(update={"spec": spec.model_copy(update={"adapters": usable})})


def adapter_status(model: ModelDeployment, name: str) -> AdapterStatus | None:
    """The adapter's status, or None until the operator has seen the adapter as the spec has it now."""
    inputs = adapter_inputs(next((each for each in model.spec.adapters if each.name == name), None))
    return next((each for each in model.status.adapters if (each.name, each.inputs) == (name, inputs)), None)


def _reported(host: Host) -> dict[str, AdapterReport]:
    return {each.adapter.name: each for each in (host.report and host.report.adapters) or ()}


def _last_served(model: ModelDeployment, replica: str) -> set[tuple[str, str]]:
    """The names and inputs of the adapters that the status has the replica serving.

    A replica may serve on while the operator cannot hear it, as just after the operator's start.
    """
    last = next((each for each in model.status.replicas if each.pod == replica), None)
    if last is None:
        return set()
    unready = set(last.unready_adapters)
    return {(each.name, each.inputs) for each in model.status.adapters if each.name not in unready}


def _wanted(model: ModelDeployment, reports: list[dict[str, AdapterReport]]) -> dict[str, _Wanted]:
    """Only a commit that has loaded is kept, so that a fix on the same branch is found."""
    spec, wanted = model.spec, dict.fromkeys(model.adapter_names, _Wanted())
    pins = {(status.name, status.inputs): status.resolved_revision for status in model.status.adapters}
    for adapter in spec.adapters:
        asked = order_for(spec, adapter)
        heard = (reported[adapter.name] for reported in reports if adapter.name in reported)
        loaded = (each.commit for each in heard if (each.adapter, each.state) == (asked, AdapterState.READY))
        inputs = adapter_inputs(adapter)
        commit = pins.get((adapter.name, inputs)) or next(loaded, None)
        order = replace(asked, revision=commit or asked.revision)
        wanted[adapter.name] = _Wanted(order, inputs, commit, adapter_claim(spec, adapter))
    return wanted


def _order(model: ModelDeployment, host: Host, wanted: Mapping[str, _Wanted]) -> Adapters | None:
    if not host.outdated:
        adapters = [each.order for each in wanted.values() if each.order and each.is_within_reach_of(host)]
    elif (had := _had(host)) is not None:
        adapters = [each for each in had if each.name in wanted and wanted[each.name].order]
    else:
        return None
    return Adapters(tuple(adapters), host.room, may_shorten=model.spec.max_model_len is None)


def _had(host: Host) -> Sequence[contract.Adapter] | None:
    """Returns the adapters of an outdated replica, or None until those are known."""
    if host.ordered:
        return host.ordered.adapters
    if host.report is None:
        return None
    return [each.adapter for each in _reported(host).values()] or list(host.inherited.values())


def _outcome(host: Host, adapter: _Wanted, report: AdapterReport | None) -> _Outcome:
    if host.report is None:
        return None
    if host.report.adapters is None:
        return _TOO_OLD
    if host.outdated or not adapter.is_within_reach_of(host):
        if report is None:
            return AdapterState.LOADING if adapter.order and adapter.order.name in host.inherited else None
        return report.state if host.outdated and report.state != AdapterState.FAILED else None
    if report is None or (adapter.order and not _is_about(report, adapter.order)):
        return AdapterState.LOADING
    return report.problem if report.state == AdapterState.FAILED else report.state


def _is_about(report: AdapterReport, order: contract.Adapter) -> bool:
    """Whether the report is about this version of the adapter, and not about an earlier one of its name."""
    return report.adapter.source == order.source and order.revision in (
        report.adapter.revision,
        report.commit,
    )


def _status(name: str, adapter: _Wanted, outcomes: list[_Outcome]) -> AdapterStatus:
    """An adapter is as far as its furthest replica, and shows any replica's failure."""
    problem = next((each for each in outcomes if isinstance(each, Problem)), None)
    under_way = (state for state in (AdapterState.READY, AdapterState.LOADING) if state in outcomes)
    return AdapterStatus(
        name=name,
        inputs=adapter.inputs,
        state=next(under_way, AdapterState.FAILED if problem else PENDING),
        resolved_revision=adapter.commit,
        reason=problem.reason if problem else None,
        message=problem.message[:LONGEST_ADAPTER_MESSAGE] if problem else None,
    )
