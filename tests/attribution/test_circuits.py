"""Finding, storing and drawing circuits, on a model in which the right one is known."""

import json
from pathlib import Path

import pandas as pd
import pytest
import torch

import site_interp as si
from site_interp.attribution import circuit_evaluation
from site_interp.cli import main
from tests import planted, released, tiny
from tests.attribution.test_scores import PAIRS

QUIET = {"check": False, "progress": False}
PROMPTS = [f"{a}{b}" for a in "jqxz" for b in "bdf"]
READING = si.load_pairs([(f"{x}1q", f"{x}2q", "7", "3") for x in PROMPTS], space=False)
TRUE_EDGES = {"input->a1.h3<v>", "a1.h3->logits"}
STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def edges():
    return si.attribute_edges(tiny.pair("llama").model, PAIRS, bos=False, **QUIET)


def test_the_planted_circuit_is_found_and_is_enough():
    model = planted.pair().model
    assert set(si.attribute_edges(model, READING, **QUIET).top(2).edges) == TRUE_EDGES
    circuit = si.find_circuit(model, READING, steps=5, **QUIET)
    assert set(circuit.edges) == TRUE_EDGES
    assert len(circuit.ranking.top(40)) == 40
    result = si.evaluate_circuit(model, READING, circuit)
    assert result.faithfulness == pytest.approx(1, abs=0.05)
    assert result.knocked_out == pytest.approx(0, abs=0.05)
    shares = result.tests.set_index("run")["faithfulness"]
    assert abs(shares["random circuit"]) < 0.05 and shares["random knocked out"] > 0.95
    assert result.nodes["lost"].tolist() == pytest.approx([1, 1], abs=0.05)
    assert si.patch_paths(model, READING, to="logits", **QUIET).top(1) == [(1, 3)]


def test_learned_gates_beat_their_start_and_repeat_under_any_budget(model, edges):
    options = {"size": 40, "bos": False, **QUIET}
    circuit = si.find_circuit(model, PAIRS, steps=60, **options)
    learned, start = (si.faithfulness(model, PAIRS, r, ks=[40]) for r in (circuit.ranking, edges))
    assert learned["kl"][0] < 0.8 * start["kl"][0]
    short = [si.find_circuit(model, PAIRS, steps=2, token_budget=n, **options) for n in (64, 9999)]
    assert short[0].edges[:20] == short[1].edges[:20]


def test_the_curve_is_each_sizes_circuit(model, edges):
    total = len(edges.to_frame())
    curve = si.faithfulness(model, PAIRS, edges, ks=[0, 50, total], draws=1)
    assert curve["faithfulness"][[0, 2]].tolist() == pytest.approx([0, 1], abs=1e-4)
    result = si.evaluate_circuit(model, PAIRS, edges.top(50), draws=1, by_node=False)
    expected = [result.faithfulness, result.faithfulness_error, result.kl]
    expected.append(result.tests["faithfulness"][2])
    found = curve.loc[1, ["faithfulness", "error", "kl", "random"]].tolist()
    assert found == pytest.approx(expected, abs=1e-4)
    assert si.faithfulness(model, PAIRS, edges)["k"].tolist()[-2:] == [total // 2, total]


def test_gpt2_and_smollm2_have_the_published_numbers_of_edges():
    from site_interp.data.edges import Graph

    assert Graph(12, 12, False, 768).n_edges == 32_491
    assert Graph(30, 9, False, 576).n_edges == 123_211


def test_a_file_is_mibs_and_gives_the_circuit_back(model, edges):
    circuit = edges.top(30)
    circuit.save("a.json")
    content = json.loads(Path("a.json").read_text())
    shape = {"n_layers": 2, "n_heads": 8, "parallel_attn_mlp": False, "d_model": 32}
    assert content["cfg"] == shape and len(content["nodes"]) == 20
    assert content["nodes"]["logits"] == {"in_graph": True}
    scores = edges.to_frame().set_index("edge")["score"].to_dict()
    expected = {e: {"score": s, "in_graph": e in circuit.edges} for e, s in scores.items()}
    assert content["edges"] == expected

    loaded = si.Circuit.load("a.json")
    assert loaded.edges == circuit.edges and loaded.ranking.scores.equal(edges.scores)
    before, after = (si.evaluate_circuit(model, PAIRS, c, by_node=False) for c in (circuit, loaded))
    assert after.tests.equals(before.tests)  # which needs its bos=False
    del content["site_interp"]
    Path("theirs.json").write_text(json.dumps(content, indent=1), encoding="utf-16")
    assert si.Circuit.load("theirs.json").ranking.top(30).edges == circuit.edges
    content["edges"]["m0->m1"]["score"] = None
    Path("partial.json").write_text(json.dumps(content))
    assert si.Circuit.load("partial.json").ranking is None


def test_a_stored_circuit_of_format_1_opens(model):
    circuit = si.Circuit.load(STORED / "circuit-1.json")
    assert circuit.edges == circuit.ranking.top(12).edges
    assert circuit.on(model).origin.method == "integrated"


def test_a_circuit_from_a_paper_saves_with_or_without_its_model(model):
    for circuit in (
        si.Circuit(heads=["L1H2"], mlps=[0]),
        si.Circuit(["input->m0", "M0 -> L1H2<q>"]),
    ):
        with pytest.warns(UserWarning, match="only site-interp can read"):
            circuit.save("bare.json")
        circuit.on(model).save("whole.json")
        bare, whole = si.Circuit.load("bare.json"), si.Circuit.load("whole.json")
        assert bare.on(model).edges == whole.edges == circuit.on(model).edges
        assert whole.is_of_nodes == circuit.is_of_nodes and whole.ranking is None
    assert circuit.edges == ["input->m0", "m0->a1.h2<q>"]


def test_a_file_holds_no_local_path_and_asks_for_its_edit(model_folder, task):
    model = si.load_model(model_folder, device=tiny.DEVICE)
    edit = tiny.random_injection(model)
    si.attribute_edges(model, task, edit=edit, limit=2, **QUIET).top(5).save("a.json")
    assert model_folder.name not in Path("a.json").read_text()
    with pytest.raises(si.OptionError, match="found with your own edit"):
        si.evaluate_circuit(model, task, si.Circuit.load("a.json"))
    assert si.evaluate_circuit(model, task, si.Circuit.load("a.json"), edit=edit, limit=2).n == 2


def test_a_file_keeps_how_a_task_was_asked_and_asks_for_its_metric(model, task):
    def first(logits, targets):
        return logits[:, 0]

    options = {"n_shots": 2, "seed": 1, "template": si.Template(bos=False), "metric": first}
    circuit = si.attribute_edges(model, task, limit=2, **options, **QUIET).top(150)
    circuit.save("a.json")
    loaded = si.Circuit.load("a.json")
    with pytest.raises(si.OptionError, match="your own metric"):
        si.evaluate_circuit(model, task, loaded)
    testing = {"limit": 2, "by_node": False, "metric": first}
    before, after = (si.evaluate_circuit(model, task, c, **testing) for c in (circuit, loaded))
    assert after.tests.equals(before.tests)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"edges"', '"edges', "damaged"),
        ('"edges"', '"links"', "lacks 'edges'"),
        ('"input->logits"', '"input->a7.h0<q>"', "no edge input->a7.h0<q> in a model of 2 layers"),
        ('"input->logits"', '"m1->m0"', "m1 does not run before m0"),
        ('"input->logits"', '"input->a0.h0"', "is no edge"),
        ('"format_version": 2', '"format_version": 3', "newer release"),
        ('"n_layers": 2', '"n_layers": 2000000000', "the limit"),
        ('"n_layers": 2', '"n_layers": "2"', "n_layers must be"),
        (', "in_graph": false', ', "in_graph": "false"', "True or False"),
        ('"score": ', '"score": NaN, "was": ', "NaN"),
    ],
)
def test_a_damaged_file_is_named(edges, old, new, message):
    Path("a.json").write_text(json.dumps(json.loads(edges.top(3).to_json())).replace(old, new))
    with pytest.raises(si.StorageError, match=f"a.json.*{message}"):
        si.Circuit.load("a.json")


def test_another_models_circuit_and_bad_arguments_are_refused(model, edges):
    twin = tiny.pair_of(tiny.plain_model("llama", seed=1), bos=True).model
    with pytest.raises(si.ModelMismatchError, match="differ"):
        si.evaluate_circuit(twin, PAIRS, edges.top(3))
    assert si.evaluate_circuit(twin, PAIRS, edges.top(3), allow_other_model=True).n == 3
    calls = {
        "2 layers of 8 heads": lambda: si.faithfulness(tiny.pair("gpt2").model, PAIRS, edges),
        "no a9.h9": lambda: si.evaluate_circuit(model, PAIRS, si.Circuit(heads=["L9H9"])),
        "no edge m0->m7": lambda: si.evaluate_circuit(model, PAIRS, si.Circuit(["m0->m7"])),
        "no reader 'a2.h0'": lambda: si.patch_paths(model, PAIRS, to="a2.h0"),
        "named like": lambda: si.Circuit(heads=[10.10]),
        "must be a list": lambda: si.Circuit(heads="L9H9"),
        "either edges": lambda: si.Circuit(),
        r"circuit.on\(model\)": lambda: si.Circuit(heads=["L0H0"]).edges,
        "only 310 edges": lambda: si.find_circuit(model, PAIRS, size=9999),
        "four pairs or more": lambda: si.find_circuit(model, PAIRS),
        "Unknown option 'steps'": lambda: si.attribute_edges(model, PAIRS, steps=3),
        "no gradient": lambda: si.attribute_edges(model, PAIRS, method="gradient", metric="kl"),
    }
    for message, call in calls.items():
        with pytest.raises(si.SiteError, match=message):
            call()


def test_the_diagram_has_every_edge_between_its_nodes(edges):
    circuit = edges.top(60)
    figure = (
        si.viz.circuit(circuit, marked={(0, h): "<b>" for h in range(8)}).charts["circuit"].figure
    )
    boxes = {box.name: (box.x, box.y) for box in figure.layout.annotations}
    drawn = {}
    for trace in figure.data:
        for i in range(0, len(trace.text or ()), 22):
            edge = trace.text[i].replace("&gt;", ">").replace("&lt;", "<")
            source, reader = edge.split("->")
            end = boxes[reader.partition("<")[0]]
            assert (trace.x[i], trace.y[i] - 10) == pytest.approx(boxes[source], abs=0.1)
            assert abs(trace.x[i + 20] - end[0]) < 29 and trace.y[i] < trace.y[i + 20] < end[1]
            drawn[edge] = reader.partition("<")[2], trace.line.color
    assert set(drawn) == set(circuit.edges)
    assert len(set(drawn.values())) == len({colour for _, colour in drawn.values()}) == 4
    assert figure.data[-1].name == "&lt;b&gt;"
    assert len(si.viz.circuit(si.Circuit([])).charts["circuit"].figure.layout.annotations) == 2


def test_the_command_tests_on_pairs_that_the_search_never_saw(monkeypatch, capsys):
    monkeypatch.setattr(si, "load_model", lambda *args, **options: planted.pair().model)
    seen = {}
    for owner, name in [(si, "find_circuit"), (circuit_evaluation, "held_out_experiment")]:
        real = getattr(owner, name)

        def noting(model, pairs, *args, name=name, real=real, **options):
            seen[name] = set(pairs)
            return real(model, pairs, *args, **options)

        monkeypatch.setattr(owner, name, noting)
    pd.DataFrame(list(READING)).to_csv("pairs.csv", index=False)
    arguments = ["circuit", "pairs.csv", "--no-space", "--steps=2"]
    assert main(arguments) == 0
    assert len(seen["held_out_experiment"]) == 3
    assert seen["find_circuit"] == set(READING) - seen["held_out_experiment"]
    assert set(si.Circuit.load("circuit/circuit.json").edges) == TRUE_EDGES
    assert pd.read_csv("circuit/tests.csv")["faithfulness"][0] == pytest.approx(1, abs=0.05)
    assert "Left running: 2 of 310 edges" in capsys.readouterr().out
    assert "Left running" in Path("circuit/circuit.html").read_text()
    Path("circuit/circuit.json").write_text("mine")
    assert main(arguments) == 1 and Path("circuit/circuit.json").read_text() == "mine"


@pytest.mark.slow
def test_an_injections_circuit_is_shown_beside_the_roles(model_folder):
    flags = f"--model {model_folder} --tasks demo-plural --limit 3 --n-prompts 1 --n-shots 2"
    flags += " --steps 1 --n-valid 2 --role-steps 1 --circuit-steps 1 --size 20 --formats html"
    assert released.script("injection_circuit", [*flags.split(), "--no-progress"]) == 0
    roles = pd.read_csv("results/demo_plural_circuit_roles.csv")
    sources = pd.read_csv("results/demo_plural_circuit.csv")["source"]
    assert roles["heads"].sum() == 16
    assert roles["edges"].sum() == sources.str.startswith("a").sum() > 0


@pytest.mark.slow
@pytest.mark.parametrize("loading", [{"dtype": "bfloat16"}, {"quantization": "nf4"}, {"disk": 1}])
def test_edges_follow_rounded_and_offloaded_weights(loading, model_folder):
    if "disk" in loading:
        places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], "cpu")
        places |= dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], "disk")
        loading = {"device_map": places}
    model = si.load_model(model_folder, **loading)
    readers = ["m1", "logits", *(f"a1.h{head}" for head in range(8))]
    pieces = si.patch_paths(model, PAIRS, to=readers, **QUIET).mlps[0]
    whole = si.attribute(model, PAIRS, method="patch", **QUIET).mlps[0]
    tiny.close(pieces, whole, 0.1)
    by_edge = si.attribute_edges(model, PAIRS, method="gradient", **QUIET).scores.sum(1)[1:]
    by_node = si.attribute(model, PAIRS, method="gradient", candidates=0, **QUIET).scores.flatten()
    assert torch.dist(by_edge, by_node) < 0.1 * by_node.norm()
    assert len(si.find_circuit(model, PAIRS, size=9, steps=2, **QUIET)) == 9
