import pytest
import torch

from rlhf import losses, rollout
from rlhf.batch import Example, count_answer_tokens
from rlhf.rollout import gae
from tests import golden
from tests.golden import check, check_grads, check_metrics

ORPO = """loss nll_loss log_odds_ratio log_odds_chosen logps/chosen logps/rejected
    rewards/accuracies rewards/margins"""
PPO = """ppo/loss/policy ppo/policy/ratio ppo/policy/clipfrac ppo/policy/approxkl
    ppo/policy/policykl ppo/policy/entropy ppo/loss/value ppo/val/error ppo/val/clipfrac
    ppo/val/var_explained env/reward_mean env/reward_std objective/kl objective/entropy
    response_length tokens"""
ILQL = """loss losses/loss_q losses/loss_v losses/loss_cql losses/loss_awac values/mean
    qvalues/0/mean awac_weight/mean"""


def test_sft_golden(float64):
    case = golden.load("sft_loss")
    examples, logits = golden.single(case["sequences"]), golden.leaves(case["sequences"], "logits")
    logp = golden.scores(logits, golden.batch_of(examples)).logp
    loss = losses.sft_loss(logp, count_answer_tokens(examples))
    loss.backward()
    check(loss, case["expected"]["loss"])
    check_grads(logits, case["expected"]["grad_logits"])


def test_micro_batches_add_up_to_the_mean_over_tokens():
    parts = [torch.tensor([-4.0]), torch.full((9,), -1.0)]
    assert sum(losses.sft_loss(logp, 10) for logp in parts).item() == pytest.approx(1.3)


@pytest.mark.parametrize("case", golden.load("reward_pair")["cases"])
def test_reward_golden(float64, case):
    file, params, expected = golden.load("reward_pair"), case["params"], case["expected"]
    [chosen], [rejected] = golden.leaves([file], "chosen"), golden.leaves([file], "rejected")
    options = {"margin": torch.tensor(params["margin"]), "center": params["center"]}
    loss, stats = losses.reward_loss(chosen, rejected, len(chosen), **options)
    loss.backward()
    check(loss, expected["loss"])
    check_metrics(stats, expected, "loss accuracy margin")
    check_grads([chosen, rejected], [expected["grad_chosen"], expected["grad_rejected"]])


@pytest.mark.parametrize("case", golden.load("orpo")["cases"])
def test_orpo_golden(float64, case):
    sides = [[pair["chosen"], pair["rejected"]] for pair in golden.load("orpo")["pairs"]]
    pairs = [Example([golden.sequence(side) for side in pair]) for pair in sides]
    logits = golden.leaves(sum(sides, []), "logits")
    batch = golden.batch_of(pairs, include_prompt=True)
    logp = golden.scores(logits, batch).logp
    a_w, a_l = batch.answer_mean(logp).view(-1, 2).unbind(1)
    chosen = logp[batch.seq % 2 == 0]
    loss, stats = losses.orpo_loss(chosen, a_w, a_l, len(chosen), len(pairs), **case["params"])
    loss.backward()
    check(loss, case["expected"]["loss"])
    check_metrics(stats, case["expected"]["metrics"] | {"loss": case["expected"]["loss"]}, ORPO)
    check_grads(logits[::2], case["expected"]["grad_chosen_logits"])
    check_grads(logits[1::2], case["expected"]["grad_rejected_logits"])


def odds_penalty(a_w, a_l, beta=1.0):
    return losses.orpo_loss(torch.zeros(1), a_w, a_l, 1, 1, beta=beta)[0]


def test_orpo_extreme_odds_golden(float64):
    case = golden.load("orpo")["odds"]
    [a_w], [a_l] = golden.leaves([case], "chosen_logp"), golden.leaves([case], "rejected_logp")
    penalties = torch.stack(
        [odds_penalty(*pair, case["beta"]) for pair in zip(a_w, a_l, strict=True)]
    )
    penalties.sum().backward()
    check(penalties, case["expected"]["penalty"])
    check_grads([a_w, a_l], [case["expected"]["grad_chosen"], case["expected"]["grad_rejected"]])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_orpo_stays_finite_when_the_model_is_sure(dtype):
    values = torch.tensor([0, -1e-8, -1e-3, -100], dtype=dtype)
    both = torch.cartesian_prod(values, values).requires_grad_()
    loss = odds_penalty(*both.unbind(1))
    loss.backward()
    assert loss.isfinite() and both.grad.isfinite().all()
    assert odds_penalty(*torch.tensor([0.5, 0.25]).log()).item() == pytest.approx(0.28768, abs=1e-5)


@pytest.mark.parametrize("case", golden.load("ppo")["cases"])
def test_ppo_golden(float64, case):
    rows, params, expected = golden.load("ppo")["sequences"], case["params"], case["expected"]
    examples = golden.single(rows)
    whole, lengths = golden.batch_of(examples), [e.n_answer_tokens for e in examples]
    with torch.no_grad():
        old, ref = (
            golden.scores(golden.leaves(rows, f"{k}_logits"), whole).logp for k in ("old", "ref")
        )
        old_values = golden.at_rows(golden.leaves(rows, "old_values"), whole)
    scores = torch.tensor([row["score"] for row in rows])
    rewards = rollout.token_rewards(old - ref, scores, lengths, params["kl_coef"])
    advantages = rollout.gae(rewards, old_values, lengths, params["gamma"], params["lam"])
    kept = {"old_logprobs": old, "rewards": rewards, "returns": advantages + old_values}
    kept["advantages"] = rollout.whiten(advantages)
    for name, tensor in kept.items():
        check(tensor, sum(expected[name], []))

    batch = golden.batch_of([examples[i] for i in case["minibatch"]])
    at, n = rollout.RolloutBuffer(examples, values=old_values, **kept).at(batch), len(batch.rows)
    logits, values = golden.leaves(rows, "new_logits"), golden.leaves(rows, "new_values")
    new = golden.scores([logits[i] for i in case["minibatch"]], batch)
    new_values = golden.at_rows([values[i] for i in case["minibatch"]], batch)
    policy_loss, stats = losses.ppo_policy_loss(
        new.logp, at.old_logprobs, at.advantages, n, cliprange=params["cliprange"]
    )
    value_loss, value_stats = losses.ppo_value_loss(
        new_values, at.values, at.returns, n, cliprange=params["cliprange_value"]
    )
    stats |= value_stats | rollout.rollout_stats(scores, old, ref)
    stats["ppo/policy/entropy"] = new.entropy.mean()
    variance = rollout.RolloutBuffer(batch.examples, returns=at.returns).explained_variance
    stats["ppo/val/var_explained"] = variance(stats["ppo/val/error"].item())
    metrics = expected["metrics"] | {"env/reward_mean": expected["metrics"]["ppo/mean_scores"]}
    metrics["env/reward_std"] = metrics["ppo/std_scores"]
    ours_only = ["ppo/policy/ratio", "response_length", "tokens"]

    skipped = stats["ppo/policy/ratio"] > params["ratio_threshold"]
    assert skipped == (expected["loss"] == 0)  # the peer zeroes the loss where we skip the update
    if skipped:
        ours_only += ["ppo/loss/policy", "ppo/loss/value"]
    else:
        loss = policy_loss + params["vf_coef"] * value_loss
        loss.backward()
        check(loss, expected["loss"])
    check_metrics(stats, metrics, PPO, ours_only)
    for leaves, name in ((logits, "grad_new_logits"), (values, "grad_new_values")):
        wanted = expected[name]
        used = leaves if len(wanted) == len(leaves) else [leaves[i] for i in case["minibatch"]]
        check_grads(used, wanted)


@pytest.mark.parametrize("case", golden.load("ilql_loss")["cases"])
def test_ilql_golden(float64, case):
    file, params, expected = golden.load("ilql_loss"), dict(case["params"]), case["expected"]
    rows, heads = file["sequences"], range(2 if params.pop("two_qs") else 1)
    batch = golden.batch_of(golden.single(rows))
    logits, q, target, v = (golden.leaves(rows, key) for key in ("logits", "q", "target_q", "v"))
    qs = [golden.scores([x[k] for x in q], batch) for k in heads]
    targets = [golden.scores([x[k].detach() for x in target], batch).picked for k in heads]
    std, mean = map(float, torch.std_mean(batch.rewards))
    rewards = rollout.episode_rewards(batch, mean, std)
    check(batch.position_ids.flatten()[batch.rows], sum(file["expected"]["action_positions"], []))
    check(rewards, sum(file["expected"]["token_rewards"], []))

    loss, stats = losses.ilql_loss(
        golden.scores(logits, batch).logp,
        torch.stack([head.picked for head in qs]),
        torch.stack([head.logsumexp for head in qs]),
        torch.stack(targets).amin(0),
        golden.at_rows(v, batch),
        rewards,
        batch.is_last,
        len(batch.rows),
        **params,
    )
    loss.backward()
    check(loss, expected["metrics"]["losses/loss"])
    check_metrics(stats, expected["metrics"] | {"loss": expected["metrics"]["losses/loss"]}, ILQL)
    check_grads(logits, expected["grad_logits"])
    check_grads(v, expected["grad_v"])
    for leaf, want in zip(q, expected["grad_q"], strict=True):
        check(leaf.grad[: len(heads)], want)


@pytest.mark.parametrize("seed", range(12))
def test_lambda_returns_are_gaes_returns(float64, seed):
    torch.manual_seed(seed)
    lengths = torch.randint(1, 40, (seed % 4 + 1,))
    rewards, v = torch.randn(2, lengths.sum())
    done = torch.zeros(len(v), dtype=torch.bool).index_fill(0, lengths.cumsum(0) - 1, True)
    gamma, lam = [1, 0.9][seed % 2], [0, 0.7, 1][seed % 3]
    want = gae(rewards, v, lengths.tolist(), gamma, lam) + v
    torch.testing.assert_close(losses.lambda_returns(rewards, v, done, gamma, lam), want)
