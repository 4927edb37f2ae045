"""A graph file's record as a networkx graph, which GraphML, GEXF and GML can all hold."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import networkx

_CORNERS = ("x1", "y1", "x2", "y2")
NOT_IN_XML = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")


class FlatKeys(dict[str, Any]):
    """Attributes that are all numbers or text. A key that `flatten` changed can be looked up."""

    def __missing__(self, key: Any) -> Any:
        if key == "box" and self.keys() >= set(_CORNERS):
            return [self[corner] for corner in _CORNERS]
        if isinstance(key, str) and key != "id":  # which the GEXF writer looks up, to write it
            if (name := _plain_key(key)) in self.keys():
                return self[name]
            if f"{name}_json" in self.keys():
                return json.loads(self[f"{name}_json"])
        raise KeyError(key)

    def __contains__(self, key: object) -> bool:
        return self.get(key, self) is not self

    def get(self, key: Any, default: Any = None) -> Any:
        try:
            return self[key]
        except KeyError:
            return default


def flatten(keys: Mapping[str, Any]) -> FlatKeys:
    """Return a record's keys, with any value but a number or text as JSON under KEY_json."""
    flat = FlatKeys()
    for key, value in keys.items():
        if isinstance(value, str) and not NOT_IN_XML.search(value):
            flat[_plain_key(key)] = str(value)
        elif type(value) in (bool, int, float):
            flat[_plain_key(key)] = value
        else:
            text = json.dumps(value, ensure_ascii=False, default=lambda array: array.tolist())
            flat[f"{_plain_key(key)}_json"] = NOT_IN_XML.sub(_escaped, text)
    return flat


def flatten_object(keys: Mapping[str, Any]) -> FlatKeys:
    """Return `flatten` of an object's keys, with its box as four numbers."""
    others = {key: value for key, value in keys.items() if key != "box"}
    return flatten(others | dict(zip(_CORNERS, keys["box"], strict=True)))


def to_network(record: dict[str, Any], object_names: Sequence[str]) -> "networkx.MultiDiGraph":
    """Return a graph file's record as a networkx graph. This modifies `record`."""
    import networkx

    network = networkx.MultiDiGraph()
    network.node_attr_dict_factory = network.edge_attr_dict_factory = FlatKeys
    objects = zip(object_names, record.pop("objects"), strict=True)
    network.add_nodes_from(enumerate(flatten_object({"name": n, **keys}) for n, keys in objects))
    for row, keys in enumerate(record.pop("relations")):
        network.add_edges_from([(keys.pop("subject"), keys.pop("object"), row, flatten(keys))])
    network.graph = flatten(record)
    return network


def _escaped(found: re.Match[str]) -> str:
    return f"\\u{ord(found[0]):04x}"


def _plain_key(key: str) -> str:
    """Return a key as GML allows it: an ASCII letter, then such letters, digits and underscores."""
    plain = re.sub(r"[^\w]", lambda found: f"_{ord(found[0]):x}_", key, flags=re.ASCII)
    return plain if plain[:1].isalpha() else f"key{plain}"
