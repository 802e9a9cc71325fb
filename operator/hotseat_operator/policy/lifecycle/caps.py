"""What a namespace may ask for. Engines request no GPU, so no ResourceQuota bounds this."""

from hotseat_operator.api.fields import ApiModel


class Cap(ApiModel):
    max_priority: int | None = None
    max_always_awake: int | None = None


class Caps(Cap):
    namespaces: dict[str, Cap] = {}

    def of(self, namespace: str) -> Cap:
        """Returns a namespace's own caps, filled in with the general ones."""
        return self.model_copy(update=self.namespaces.get(namespace, Cap()).model_dump(exclude_none=True))
