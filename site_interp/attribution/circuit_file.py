"""A circuit's file: the JSON of the MIB benchmark, with our own details under one more key."""

import dataclasses
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from site_interp.data.edges import LOGITS, Graph, node_of, split_edge
from site_interp.data.reading.text import read_bytes
from site_interp.edits.files import without_local_paths
from site_interp.errors import SiteError, StorageError, require_count, require_flag
from site_interp.files import PathLike, to_path
from site_interp.models.identity import ModelIdentity

FORMAT_VERSION = 1
_OUR_KEY = "site_interp"
_MOST_HEADS = 6000  # in a model. Llama-3.1-70B has 5,120, and 40 million edges


class Stored(NamedTuple):
    graph: Graph | None
    edges: list[str]
    """Those that are in the circuit."""
    scores: Float[Tensor, "source reader"] | None
    details: dict[str, Any]
    identity: ModelIdentity | None = None


def written(stored: Stored) -> str:
    """The circuit's edges come first, in their order. Without scores, they are 1 and the rest 0."""
    graph = stored.graph
    edges = {edge: {"score": 1.0, "in_graph": True} for edge in stored.edges}
    used = {node_of(end) for edge in stored.edges for end in split_edge(edge)}
    nodes = sorted(used)
    if graph is not None:
        nodes = [*graph.sources, LOGITS]
        places = graph.places.tolist()
        names = graph.names(places)
        for name in names:
            edges.setdefault(name, {"score": 0.0, "in_graph": False})
        if stored.scores is not None:
            for name, score in zip(names, stored.scores.flatten()[places].tolist(), strict=True):
                edges[name]["score"] = score
    ours = {"format_version": FORMAT_VERSION, "has_scores": stored.scores is not None}
    identity = stored.identity and dataclasses.asdict(stored.identity)
    model = without_local_paths({"model": identity, "recipe": {}})["model"]
    content = {
        "cfg": graph and dataclasses.asdict(graph),
        "nodes": {node: {"in_graph": node in used} for node in nodes},
        "edges": edges,
        _OUR_KEY: ours | stored.details | {"model": model},
    }
    return json.dumps(content)


@contextmanager
def opened(path: PathLike) -> Iterator[Stored]:
    """Whatever is found wrong with it, here or in the block, is an error that names the file."""
    try:
        yield _parsed(json.loads(read_bytes(to_path(path))))
    except KeyError as error:
        raise StorageError(f"{path} is no circuit, or is damaged: it lacks {error}.") from error
    except (ValueError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        raise StorageError(f"{path} is no circuit, or is damaged: {error}.") from error
    except SiteError as error:
        raise StorageError(f"Cannot open the circuit {path}. {error}") from error


def _parsed(content: Any) -> Stored:
    if not isinstance(content, dict):
        raise TypeError("it must hold cfg, nodes and edges")
    details = content.get(_OUR_KEY, {})
    if details.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
        raise StorageError("It was written by a newer release of site-interp.")
    entries = content["edges"]
    for name, entry in entries.items():
        require_flag(f"in_graph of {name!r:.40}", entry["in_graph"])
    edges = [name for name, entry in entries.items() if entry["in_graph"]]
    if details and content["cfg"] is None:
        return Stored(None, edges, None, details)

    graph = _graph(content["cfg"])
    places = list(map(graph.place, entries))
    scores = None
    given = [entry["score"] for entry in entries.values() if entry.get("score") is not None]
    if len(given) == graph.n_edges and details.get("has_scores", True):
        values = torch.tensor(list(map(float, given)))
        if not values.isfinite().all():
            raise ValueError("a score is NaN or infinite")
        scores = torch.zeros(graph.is_edge.shape)
        scores.view(-1)[places] = values
    identity = details.get("model") and ModelIdentity.from_json(details["model"])
    return Stored(graph, edges, scores, details, identity)


def _graph(cfg: dict[str, Any]) -> Graph:
    for name in ("n_layers", "n_heads", "d_model"):
        require_count(name, cfg[name])
    require_flag("parallel_attn_mlp", cfg["parallel_attn_mlp"])
    if cfg["n_layers"] * cfg["n_heads"] > _MOST_HEADS:
        raise StorageError(f"Its model has more than {_MOST_HEADS:,} heads, which is the limit.")
    return Graph(**{field.name: cfg[field.name] for field in dataclasses.fields(Graph)})
