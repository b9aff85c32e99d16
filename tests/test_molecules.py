import csv
import io
import json
from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from rdkit import Chem
from tiny import set_flags, with_random_weights

from experiments.molecules.__main__ import main
from experiments.molecules.config import ModelConfig
from experiments.molecules.graphs import Graph, parse
from experiments.molecules.model import MoleculeModel, padded
from experiments.molecules.run import MoleculeRun
from experiments.molecules.table import read_table
from image_transformer import UserError
from image_transformer.training.trainer import Plan, Trainer

SIZES = {"layers": 1, "width": 16, "heads": 2, "head_size": 8, "feed_forward": 16, "dropout": 0.0}
KINDS = {"relations": {}, "none": {"relations": False}, "bonded": {"bonded_only": True}}
AWKWARD = [
    "C",
    "[Na+].CC(=O)[O-]",
    "C12C3C4C1C5C2C3C45",
    "C[C@H](N)c1ccc2[nH]ccc2c1C#N",
    "C1CC2CCC1CN2",
    "F/C=C/CCCCCCCO",
]


def molecules(*arguments):
    main([str(argument) for argument in arguments])


def test_graph_attention_equals_message_passing():
    config, rng = ModelConfig(**SIZES, key_value_heads=1), np.random.default_rng(2)
    layer = with_random_weights(partial(MoleculeModel, config)).transformer.layers[0].attention
    x, relations = jax.random.normal(jax.random.key(0), (2, 9, 16)), rng.integers(5, size=(2, 9, 9))
    mask = (rng.random((2, 9, 9)) < 0.5) | np.eye(9, dtype=bool)
    own = zip(layer.keys_and_values(x), layer.related[...], strict=True)
    keys, messages = (y.repeat(2, 2)[:, None] + table[relations][:, :, :, None] for y, table in own)
    weights = jax.nn.softmax(np.einsum("bqhd,bqkhd->bhqk", layer.queries(x), keys) / 8**0.5, where=mask[:, None])
    expected = layer.merge_heads(jax.numpy.einsum("bhqk,bqkhd->bqhd", weights, messages))
    np.testing.assert_allclose(
        layer(x, None, SimpleNamespace(mask=mask, extras=relations), None)[0], expected, atol=1e-5
    )


def predictor(kind):
    model = with_random_weights(partial(MoleculeModel, ModelConfig(**SIZES | KINDS[kind])))
    compiled = jax.jit(lambda batch: model(batch))
    return lambda graphs, size=16: np.asarray(compiled(padded(list(graphs), size)))


@pytest.mark.parametrize("kind", KINDS)
def test_neither_the_numbering_of_atoms_nor_padding_changes_a_prediction(kind):
    predict, rng = predictor(kind), np.random.default_rng(0)
    expected, read = predict(map(parse, AWKWARD)), list(map(Chem.MolFromSmiles, AWKWARD))
    assert len(set(expected)) == len(AWKWARD)
    for _ in range(5):
        graphs = [(graph, rng.permutation(len(graph.traits))) for graph in map(parse, AWKWARD)]
        shuffled = [Graph(g.traits[o], g.amounts[o], g.relations[o][:, o], g.name) for g, o in graphs]
        np.testing.assert_allclose(predict(shuffled, 23), expected, atol=1e-4)
        renumbered = [Chem.RenumberAtoms(own, rng.permutation(own.GetNumAtoms()).tolist()) for own in read]
        rewritten = [Chem.MolToSmiles(own, canonical=False) for own in renumbered]
        np.testing.assert_allclose(predict(map(parse, rewritten), 23), expected, atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_what_each_kind_can_tell_apart(kind):
    """Each pair has the same atoms. In the second they also have the same neighbours."""
    pairs = ["Oc1ccccc1O", "Oc1ccc(O)cc1", "CCCC(C)CCCCCC", "CCCCC(C)CCCCC"]
    ortho, para, near, far = predictor(kind)(map(parse, pairs))
    assert (abs(ortho - para) > 1e-5) == (kind != "none")
    assert (abs(near - far) > 1e-5) == (kind == "relations")


def test_bonds_and_paths_pick_the_relations():
    assert parse("CC=CC#N.O").relations[[4, 2]].tolist() == [[9, 8, 7, 5, 0, 1], [7, 4, 0, 3, 7, 1]]
    assert parse("c1ccccc1").relations[0].tolist() == [0, 6, 7, 8, 7, 6]


SAVED = {
    "clean": 'name,smiles,value\n"1,2-diol",OCCO,-1.5\nmethane,C,2\n',
    "windows": '\ufeffSMILES,name,value\r\n OCCO ,"two\r\nlines", -1.5\r\n\r\n,,\r\nC,methane,2e0',
    "semicolons": "Solubility\n\nname;smiles;value\n1,2-diol;OCCO;\N{MINUS SIGN}1.5\nmethane;C;2\n",
}


@pytest.mark.parametrize("name", SAVED)
def test_how_a_file_was_saved_changes_nothing(name, tmp_path):
    (tmp_path / "a.csv").write_bytes(SAVED[name].encode())
    table = read_table(tmp_path, "smiles", "value")
    assert (table.smiles, table.values.tolist()) == (["OCCO", "C"], [-1.5, 2])


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("a,C1CC,1", "not a SMILES"),
        ("a,CC O,1", "not a SMILES"),
        ("a,,1", "not a SMILES"),
        ("a,C(C)(C)(C)(C)C,1", "valence"),
        (f"a,{'C' * 300},1", "256 heavy atoms"),
        ("a,CC,nan", "value must be a number"),
        ("a,CC,", "value must be a number"),
        ("a,CC,1,5", "4 cells"),
        ('a,CC,"1', "quote"),
    ],
    ids=range(9),
)
def test_a_bad_row_is_named_by_its_line(row, cause, tmp_path):
    (tmp_path / "a.csv").write_text(f'name,smiles,value\n"two\nlines",C,1\n\n{row}\nb,O,2\n')
    with pytest.raises(UserError, match=f"Line 5 of .*{cause}"):
        read_table(tmp_path / "a.csv", "smiles", "value")


@pytest.mark.parametrize(
    ("delimiter", "cells", "values"),
    [
        (";", ["-0,77", "1,234", "2"], [-0.77, 1.234, 2]),
        (",", ['"1,5"', '"1,5E-03"'], [1.5, 0.0015]),
        ("\t", ["0,125", "1,234"], [0.125, 1.234]),
        (";", ["5,123", "6,500"], [5.123, 6.5]),
        (";", ["1,234", "56"], None),
        (";", ["1,5", "1.234"], None),
        (";", ["1.234,5"], None),
    ],
)
def test_decimal_commas_are_read_where_they_are_plain(delimiter, cells, values, tmp_path):
    (path := tmp_path / "a.csv").write_text(f"smiles{delimiter}y\n" + "".join(f"C{delimiter}{y}\n" for y in cells))
    if values:
        assert read_table(path, "smiles", "y").values.tolist() == values
    else:
        with pytest.raises(UserError, match=r"Line 2 .* is unclear"):
            read_table(path, "smiles", "y")


def test_the_target_is_guessed_only_where_it_is_plain(tmp_path):
    (tmp_path / "a.csv").write_text("predicted,Measured mass,smiles\n1,2,C\n")
    assert read_table(tmp_path, "smiles", "").values.tolist() == [2]
    (tmp_path / "a.csv").write_text("mass,volume,smiles\n1,2,C\n")
    with pytest.raises(UserError, match="Name the column to predict"):
        read_table(tmp_path, "smiles", "")


def test_ways_to_write_a_molecule_that_the_model_cannot_tell_apart_have_one_name():
    assert {parse(smiles).name for smiles in ("OC", "[CH3:1]O", "[2H]OC", "[13CH3]O")} == {"CO"}
    assert parse("[H]/N=C/C").name == parse("N=CC").name


def write_chains(path, ends="ONFS"):
    """Each is there twice, written from either end."""
    chains = [("C" * length + end, 100 + 7 * length**0.7 - 9 * (end == "O")) for length in range(1, 11) for end in ends]
    path.write_text("smiles,value\n" + "".join(f"{s},{value}\n{s[::-1]},{value}\n" for s, value in chains))
    return path


def test_splits_keep_repeated_molecules_together(tmp_path):
    table = read_table(write_chains(tmp_path / "a.csv"), "smiles")
    splits = table.splits(seed=0)
    assert [len(rows) for rows in splits.values()] == [64, 8, 8]
    assert sorted(np.concatenate(list(splits.values()))) == list(range(80))
    assert all((rows[::2] + 1 == rows[1::2]).all() for rows in splits.values())
    assert set(table.splits(seed=1)["test"]) != set(splits["test"])


@pytest.mark.slow
def test_it_learns_and_predicts_in_the_units_of_the_file(tmp_path, capsys):
    def printed(*arguments):
        capsys.readouterr()
        molecules(*arguments)
        return capsys.readouterr().out

    settings = {f"model.{name}": value for name, value in SIZES.items()} | {"data.buckets": 2, "train.batch_size": 8}
    data, run = write_chains(tmp_path / "a.csv"), tmp_path / "run"
    molecules("train", "--data", data, "--out", run, "--steps", 400, *set_flags(settings))
    score, table = json.loads(printed("evaluate", run, "--json")), read_table(data, "smiles", "value")
    rows = list(csv.DictReader(io.StringIO(printed("predict", run, "--data", data))))
    errors = np.array([float(row["prediction"]) for row in rows]) - table.values
    assert [row["smiles"] for row in rows] == table.smiles
    assert score["rmse"] == pytest.approx(np.sqrt(np.mean(errors[table.splits(0)["test"]] ** 2)), abs=1e-3)
    assert score["rmse"] < 0.15 * table.values.std()

    assert printed("predict", run, "CO", "OC").split()[1:] == [",".join(row.values()) for row in rows[:2]]
    assert MoleculeRun(run).metadata["mean"] == pytest.approx(table.values[table.splits(0)["train"]].mean())

    header, *lines = data.read_text().splitlines()
    (tmp_path / "sorted.csv").write_text("\n".join([header, *sorted(lines)]))
    assert MoleculeRun(run).evaluate(data=tmp_path / "sorted.csv")["rmse"] == pytest.approx(score["rmse"], rel=1e-4)
    assert MoleculeRun(run).evaluate(data=write_chains(data, "ONFSI"))["molecules"] == 20 + 8
    with pytest.raises(SystemExit, match="has changed since training"):
        molecules("evaluate", run)
    with pytest.raises(SystemExit, match="one column named 'mass', but has: smiles, value"):
        molecules("train", "--data", data, "--out", tmp_path / "other", "--target", "mass")


@pytest.mark.slow
def test_compare_resumes_runs_of_a_given_time(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(Trainer, "plan", lambda _: Plan(2, 1, 2))
    settings = {f"model.{name}": value for name, value in SIZES.items()} | {"data.buckets": 1, "train.validations": 1}
    options = "--data", write_chains(tmp_path / "a.csv"), "--out", tmp_path / "runs", "--minutes", 1, "--splits", 2
    molecules("compare", *options, *set_flags(settings))
    table = capsys.readouterr().out
    assert f"{MoleculeRun(tmp_path / 'runs/no-relations-1').evaluate()['rmse']:.3f})" in table.splitlines()[3]
    molecules("compare", *options, *set_flags(settings))
    assert capsys.readouterr().out == table
