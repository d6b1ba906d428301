import operator
from collections import namedtuple

import pytest

import legato as lg

Pair = namedtuple("Pair", "left right")
PYTREE = {"b": [1, None, (2,)], "a": Pair(3, {})}


def test_leaves_follow_sorted_keys_and_none_is_empty():
    assert lg.tree.leaves(PYTREE) == [3, 1, 2]
    assert lg.tree.leaves(None) == []


def test_unflatten_undoes_flatten():
    leaves, structure = lg.tree.flatten(PYTREE)
    assert structure == lg.tree.structure(PYTREE) != lg.tree.structure(leaves)
    assert repr(lg.tree.unflatten(structure, iter(leaves))) == repr(PYTREE)


def test_map_pairs_leaves_by_key_and_keeps_the_first_order():
    result = lg.tree.map(operator.sub, {"b": 5, "a": 7}, {"a": 1, "b": 2})
    assert list(result.items()) == [("b", 3), ("a", 6)]


def test_a_later_pytree_may_have_a_branch_where_the_first_has_a_leaf():
    assert lg.tree.map(operator.mul, [2, 1], [[0], (1, 2)]) == [[0, 0], (1, 2)]


def test_is_leaf_stops_the_descent():
    assert lg.tree.map(len, [(1, 2), (3,)], is_leaf=lambda x: isinstance(x, tuple)) == [2, 1]
    assert lg.tree.leaves([None, 1], lambda x: x is None) == [None, 1]


def test_reduce_goes_from_the_left():
    assert lg.tree.reduce(operator.sub, PYTREE) == 3 - 1 - 2
    assert lg.tree.reduce(lambda *x: x, [1], None) == (None, 1)
    with pytest.raises(lg.DTypeError, match="initializer"):
        lg.tree.reduce(operator.add, {})


@pytest.mark.parametrize(
    ("other", "shown"),
    [({"b": [1]}, "{'b': [*]}"), ({"a": (1,)}, "{'a': (*,)}"), (None, "None"), (1, "*")],
)
def test_a_mismatch_shows_both_structures(other, shown):
    with pytest.raises(lg.DTypeError) as caught:
        lg.tree.map(operator.add, {"a": [1]}, other)
    assert caught.value.message.endswith(f"{{'a': [*]}}, not {shown}")


def test_an_error_from_the_function_is_left_alone():
    with pytest.raises(ValueError, match="invalid literal"):
        lg.tree.map(int, ["x"], [10])


def test_unflatten_checks_its_arguments():
    with pytest.raises(lg.ArgumentError, match="has 3 leaves, not 1"):
        lg.tree.unflatten(lg.tree.structure(PYTREE), [1])
    with pytest.raises(lg.DTypeError, match="structure and then leaves"):
        lg.tree.unflatten([1], lg.tree.structure(1))
