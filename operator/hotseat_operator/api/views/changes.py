"""What `hotseat apply`, `delete` and `logs` say to a `hotseat up`, and what it answers."""

from typing import Literal

from hotseat_operator.api.fields import GROUP, Observed

# PATCH on the first applies manifests. DELETE on it, and GET on the second, take `name` and `namespace`.
MODELS_PATH = "/modeldeployments"
LOGS_PATH = "/logs"
# A model from the command line has this annotation, so that commands find it by the words that started it.
GIVEN_AS = f"{GROUP}/given-as"

Outcome = Literal["created", "configured", "unchanged", "deleted"]


class Change(Observed):
    namespace: str
    name: str
    outcome: Outcome


class Changes(Observed):
    changes: list[Change]
