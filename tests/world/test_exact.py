"""Each real script reaches its exact answer, and no copy with a classic bug does."""

import pytest

from course.exact import CASES
from course.lab import GAMMA, TAU
from course.optima import ilql_error


@pytest.mark.parametrize("name", CASES)
def test_the_script_reaches_its_exact_answer(lab, name):
    case = CASES[name]
    assert case.distance(lab, case.train(lab)) < case.tolerance


@pytest.mark.parametrize(("name", "bug"), [(n, bug) for n in CASES for bug in CASES[n].bugs])
def test_a_copy_with_a_bug_does_not(lab, name, bug):
    case = CASES[name]
    assert case.distance(lab, case.train(lab, bug)) > case.tolerance


@pytest.mark.parametrize("shared, lam", [(True, 0), (False, 0.8), (True, 0.8)])
def test_ilqls_shared_head_and_lambda_reach_their_own_answer_and_not_the_other(lab, shared, lam):
    run, limit = lab.train("ilql", shared_q_head=shared, lam=lam), CASES["ILQL"].tolerance
    assert ilql_error(run, TAU, GAMMA, lam) < limit < ilql_error(run, TAU, GAMMA, 0.8 - lam)
