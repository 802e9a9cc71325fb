"""Reads a ModelDeployment as the API server has stored it, perhaps under a later version's CRD."""

import logging

from pydantic import ValidationError

from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.kube.runtime.cache import key_of
from hotseat_operator.kube.runtime.client import Object

log = logging.getLogger(__name__)


def parse_model(body: Object) -> ModelDeployment | None:
    try:
        # An upgrade updates the CRDs first, and their new fields must not break the running processes.
        return ModelDeployment.model_validate(body, extra="ignore")
    except ValidationError as error:
        log.error("%s does not match this version's schema; are the CRDs current? %s", key_of(body), error)
        return None
