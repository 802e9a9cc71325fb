"""Spells out what engines send and what the operator stores, as one line for each tag and field."""

import msgspec.inspect as inspect


def spelled(path, kind, within=()):
    """Class names appear only as tags, so a class may be renamed as long as its tag is kept."""
    match kind:
        case inspect.StructType() if kind.cls in within:
            yield f"{path}: the same as its parent"
        case inspect.StructType():
            path += f"<{kind.tag_field}={kind.tag}>" if kind.tag else ""
            for field in kind.fields:
                yield from spelled(f"{path}.{field.encode_name}", field.type, (*within, kind.cls))
        case inspect.UnionType():
            for option in kind.types:
                yield from spelled(path, option, within)
        case inspect.DictType():
            yield from spelled(f"{path}.*", kind.value_type, within)
        case inspect.CollectionType():
            yield from spelled(f"{path}[]", kind.item_type, within)
        case inspect.EnumType():
            yield from (f"{path} = {member.value}" for member in kind.cls)
        case _:
            yield f"{path}: {type(kind).__name__.removesuffix('Type').lower()}"


def wire_lines(**roots):
    return {line for name, root in roots.items() for line in spelled(name, inspect.type_info(root))}
