"""Merge patches and strategic merge patches. Neither changes its arguments."""

_MERGE_KEYS = {"conditions": "type", "reservedFor": "uid", "ownerReferences": "uid"}
_REMOVE = "$deleteFromPrimitiveList/"


def merge(old, patch, strategic=False):
    if not isinstance(patch, dict):
        return patch
    new = dict(old) if isinstance(old, dict) else {}
    for name, value in patch.items():
        if strategic and name.startswith(_REMOVE):
            name = name.removeprefix(_REMOVE)
            new[name] = [item for item in new.get(name, ()) if item not in value]
        elif value is None:
            new.pop(name, None)
        elif strategic and name in _MERGE_KEYS:
            new[name] = _merge_by(_MERGE_KEYS[name], new.get(name, ()), value)
        elif strategic and name == "finalizers":
            new[name] = list(dict.fromkeys([*new.get(name, ()), *value]))
        else:
            new[name] = merge(new.get(name), value, strategic)
    return new


def _merge_by(key, old, patch):
    items = {item[key]: item for item in old}
    for item in patch:
        if item.get("$patch") == "delete":
            items.pop(item[key], None)
        else:
            items[item[key]] = merge(items.get(item[key]), item, True)
    return list(items.values())
