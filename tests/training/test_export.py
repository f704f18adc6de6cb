"""NumPy gives the answers of the libraries that did the fitting."""

import numpy as np
import pytest
import xgboost
from sklearn.tree import DecisionTreeClassifier

from seer.core.problem import DTYPES, as_cudnn_runs_it
from seer.generation.sets import generate
from seer.prediction.encoding import Encoding
from seer.prediction.features import NAMES, PeakRates, feature_matrix
from seer.prediction.forest import Forest, pack
from seer.prediction.nets import trunk
from seer.prediction.weights import Trunk, weights_of
from seer.training import optimizer
from seer.training.encoding import fit_encoding
from seer.training.trees import constant, export_booster, export_classifier

EVERY_COLUMN = range(len(NAMES))


@pytest.fixture(scope="module")
def matrix():
    convs = [as_cudnn_runs_it(sample.conv) for sample in generate("random", 600, 3)]
    return feature_matrix(convs, PeakRates(100, dict.fromkeys(DTYPES, 1e8), 1e6, 2.0))


@pytest.fixture(scope="module")
def target(matrix):
    noise = np.random.default_rng(0).normal(size=len(matrix))
    return (np.log(matrix[:, NAMES.index("intensity")]) + noise).astype(np.float32)


def test_boosted_trees_agree_with_xgboost(matrix, target):
    settings = {"base_score": 0, "max_depth": 7, "nthread": 1}
    boosters = [
        xgboost.train(settings, xgboost.DMatrix(matrix[:400], sign * target[:400]), rounds)
        for sign, rounds in ((1, 60), (-1, 5))
    ]
    forest = Forest.of([export_booster(booster) for booster in boosters], len(NAMES))
    expected = np.array([booster.predict(xgboost.DMatrix(matrix)) for booster in boosters])
    # Enough pairs for the walk to be cut into chunks, and then a single one.
    outputs = forest.sums(matrix, np.repeat(range(600), 2).tolist(), [0, 1] * 600)
    assert outputs == pytest.approx(expected.T.ravel(), abs=1e-4)
    assert forest.sums(matrix, [599], [0]) == pytest.approx([expected[0, 599]], abs=1e-4)


def test_a_decision_tree_agrees_with_scikit_learn_even_on_its_thresholds(matrix, target):
    classifier = DecisionTreeClassifier(random_state=0).fit(matrix[:400], target[:400] > 3)
    tree, rows = classifier.tree_, [matrix]
    for node in np.flatnonzero(tree.children_left >= 0)[:20]:
        rows.append(matrix[:50].copy())
        rows[-1][:, tree.feature[node]] = tree.threshold[node]
    rows = np.vstack(rows)
    forest = Forest.of([constant(1), export_classifier(classifier), constant(0)], len(NAMES))
    decision_tree = forest.decision_tree(1)
    assert [decision_tree.predict(row) for row in rows.tolist()] == classifier.predict(
        rows
    ).tolist()
    assert [forest.decision_tree(i).predict(rows[0]) for i in (0, 2)] == [True, False]


def test_stored_features_are_found_by_their_columns(matrix, target):
    booster = xgboost.train({"base_score": 0}, xgboost.DMatrix(matrix, target), 5)
    arrays = pack([export_booster(booster)])
    mirrored = Forest(arrays, EVERY_COLUMN[::-1]).sums(matrix[:, ::-1], range(50), [0] * 50)
    assert mirrored == Forest(arrays, EVERY_COLUMN).sums(matrix, range(50), [0] * 50)


def test_numpy_runs_a_stored_net_as_jax_does(matrix):
    inputs = Encoding(fit_encoding(matrix), EVERY_COLUMN).inputs(matrix)
    size = optimizer.NetSize(width=16, gates=8, blocks={"trunk": 2})
    weights = optimizer.initial_weights(np.random.default_rng(0), inputs.shape[1], size)
    expected = np.array(trunk(weights, inputs, optimizer.jnp))
    stored = Trunk(weights_of("net", optimizer.to_stored_arrays("net", weights)))
    outputs = stored(inputs)
    assert expected.std() > 0.3
    assert outputs == pytest.approx(expected, abs=0.005)
    assert (stored(inputs[77:78]) == outputs[77]).all()


def test_a_nets_inputs_stop_growing_outside_their_range(matrix):
    far = np.outer([1e3, 1e9], matrix.max(axis=0) + 2**22).astype(np.float32)
    near, further = Encoding(fit_encoding(matrix), EVERY_COLUMN).inputs(far)
    assert near == pytest.approx(further)
