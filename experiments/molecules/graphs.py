"""A molecule as a graph of its heavy atoms. Nothing here depends on how the atoms are numbered."""

from typing import NamedTuple

import numpy as np
from rdkit import Chem, rdBase
from rdkit.Chem import rdMolDescriptors

from image_transformer.messages import UserError, require

MOST_ATOMS = 256
MOST_CHARACTERS = 20 * MOST_ATOMS
# Relations. A path of n bonds, from two on, is BONDED + n.
SAME_ATOM, UNCONNECTED, OTHER_BOND, BONDED = 0, 1, 2, 5
BONDS = {Chem.BondType.SINGLE: 3, Chem.BondType.DOUBLE: 4, Chem.BondType.TRIPLE: 5, Chem.BondType.AROMATIC: 6}
# How many values each of an atom's traits has. Larger ones count as the last.
TRAITS = {"element": 119, "degree": 7, "hydrogens": 5, "charge": 5, "hybridisation": 9, "aromatic": 2, "ring": 9}
AMOUNTS = 3


class Graph(NamedTuple):
    traits: np.ndarray  # [atoms, TRAITS]
    amounts: np.ndarray  # [atoms, AMOUNTS]: each atom's share of log P, refractivity and polar surface
    relations: np.ndarray  # [atoms, atoms]
    name: str  # its canonical SMILES


def parse(smiles: str) -> Graph:
    """RDKit itself would drop what follows a space, and odd characters at either end."""
    text = smiles.strip()
    require(len(text) <= MOST_CHARACTERS, f"a SMILES may have {MOST_CHARACTERS:,} characters, not {len(text):,}")
    require(text.isascii() and text.isprintable() and len(text.split()) == 1, f"{smiles!r} is not a SMILES")
    with rdBase.BlockLogs():
        if molecule := Chem.MolFromSmiles(text):
            return graph_of(molecule)
        unchecked = Chem.MolFromSmiles(text, sanitize=False)
        problems = Chem.DetectChemistryProblems(unchecked) if unchecked else ()
    raise UserError(f"{text!r} is not a molecule: {problems[0].Message()}" if problems else f"{text!r} is not a SMILES")


def rewritten(molecule: Chem.Mol) -> Chem.Mol:
    """The molecule in canonical form, without the stereochemistry, isotopes and maps that the model cannot see."""
    for atom in molecule.GetAtoms():
        atom.SetAtomMapNum(0)
    result = Chem.MolFromSmiles(Chem.MolToSmiles(molecule, isomericSmiles=False))
    require(result, "RDKit cannot read its own SMILES of this molecule")
    return result


def graph_of(molecule: Chem.Mol) -> Graph:
    count = molecule.GetNumHeavyAtoms()
    require(count <= MOST_ATOMS, f"a molecule may have {MOST_ATOMS} heavy atoms, not {count:,}")
    # The first rewriting drops hydrogens that only marked an isotope or a side, and the second fixes the order.
    molecule = rewritten(rewritten(molecule))
    count, rings = molecule.GetNumAtoms(), molecule.GetRingInfo()

    def traits_of(atom: Chem.Atom) -> tuple[int, ...]:
        counts = atom.GetAtomicNum(), atom.GetDegree(), atom.GetTotalNumHs(), atom.GetFormalCharge() + 2
        return *counts, int(atom.GetHybridization()), atom.GetIsAromatic(), rings.MinAtomRingSize(atom.GetIdx())

    traits = list(map(traits_of, molecule.GetAtoms()))
    amounts = np.c_[rdMolDescriptors._CalcCrippenContribs(molecule), rdMolDescriptors._CalcTPSAContribs(molecule)]

    paths = Chem.GetDistanceMatrix(molecule)
    relations = np.select([paths == 0, paths > count], [SAME_ATOM, UNCONNECTED], BONDED + paths).astype(np.int16)
    for bond in molecule.GetBonds():
        ends = bond.GetBeginAtomIdx(), bond.GetEndAtomIdx()
        relations[ends] = relations[ends[::-1]] = BONDS.get(bond.GetBondType(), OTHER_BOND)
    return Graph(
        np.clip(traits, 0, np.array(list(TRAITS.values())) - 1).astype(np.int16),
        (amounts / [0.5, 5, 20]).astype(np.float32),  # each to about 1
        relations,
        Chem.MolToSmiles(molecule),
    )
