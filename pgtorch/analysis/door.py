"""`estimator_moments`, the one way to any estimator's exact moments: by its closed form, or else by listing."""

from collections.abc import Callable, Iterable
from contextlib import suppress

import torch
from torch import Tensor, nn

from pgtorch._runtime.autograd import grad_or_zeros
from pgtorch.analysis.listing import Listing, Loop, NotMappable, Piece, mapped
from pgtorch.analysis.moments import Moments
from pgtorch.analysis.scores import TableScores, scores_of, through_softmax
from pgtorch.errors import InputError
from pgtorch.estimators.protocol import Estimator, exact
from pgtorch.model.checks import in_form_of
from pgtorch.model.mdp import TabularMDP
from pgtorch.model.policies import joined, trainable
from pgtorch.objectives.protocol import Objective, check_objective, is_timed, knows, returns_or_plain


def estimator_moments(estimator: Estimator, mdp: TabularMDP, pi: Tensor | nn.Module, metric: Objective) -> Moments:
    """The exact mean and variance of the gradient that one call of an estimator gives.

    The built-in estimators have closed forms. Your own must draw only through `sample`, and is called on every batch
    that it can draw, so it needs a tiny world. There may be ten million if `torch.vmap` can run its code, and
    otherwise 100,000. An estimator that learns is judged as it stands.

    Args:
        estimator: Such as `GRPO()`, or a function `estimator(mdp, pi, metric, *, generator)` that gives a tensor to
            differentiate.
        mdp: The environment's model, from `make_mdp`.
        pi: One policy, as probabilities [S, A] or as a module.
        metric: The objective, which is handed to the estimator.

    Returns:
        An object with the `.mean` of the estimate, and its `.total_variance` E‖ĝ − Eĝ‖². They are by the logits of a
        table, [S, A], or by a module's parameters, flattened and joined if it has several. Its `.method` is "closed
        form" or "listing".

    Example:
        >>> def one_step(mdp, pi, metric, *, generator):
        ...     step = pg.sample(mdp, pi, episodes=1, horizon=1, generator=generator)
        ...     return (step.rewards * step.log_probs_of(pi)).sum()
        >>> mdp, pi = pg.make_mdp("pgtorch/Kakade-v0"), [[0.5, 0.5], [0.5, 0.5]]
        >>> pg.estimator_moments(one_step, mdp, pi, pg.AverageValue(0)).mean.tolist()
        [[0.125, -0.125], [0.25, -0.25]]
    """
    check_objective(metric)
    if has_closed_form(estimator):
        moments: Moments = estimator.moments(mdp, pi, metric)  # type: ignore[attr-defined]
        return moments
    return listed_moments(estimator, mdp, pi, metric)


def has_closed_form(estimator: Estimator) -> bool:
    return knows(estimator, "moments") and callable(getattr(estimator, "moments", None))


def listed_moments(estimator: Estimator, mdp: TabularMDP, pi: Tensor | nn.Module, metric: Objective) -> Moments:
    scores = scores_of(mdp, pi, is_timed(metric))
    given = scores.given if isinstance(pi, nn.Module) else scores.table
    listing = Listing(estimator, mdp, given, metric, trainable(pi) if isinstance(pi, nn.Module) else ())
    with listing.watching():
        try:
            mean, variance = _by_vmap(listing, given, scores)
        except NotMappable:
            piece = _by_loop(listing, pi, scores.table).piece()
            mean, variance = _mean_and_variance([piece], lambda own: own.flatten(1))
    moments = Moments(in_form_of(scores.given, mean), lambda: variance, [pi, *returns_or_plain(metric).asking(mdp)])
    moments.method = "closed form" if estimator is exact else "listing"
    return moments


def _by_vmap(listing: Listing, given: Tensor, scores: TableScores) -> tuple[Tensor, float]:
    def in_coordinates(gradients: Tensor) -> Tensor:
        by_logits = through_softmax(torch.from_numpy(scores.pi), gradients.flatten(1, -2))
        with suppress(InputError):  # the module may be too large for that
            return scores.coordinates(by_logits.flatten(1))
        raise NotMappable

    if scores.moves_sums:  # which a gradient by the logits does not show
        raise NotMappable
    mean, variance = _mean_and_variance(mapped(listing, given, each=True), in_coordinates)
    return scores.gradient(mean.reshape(scores.pi.shape).numpy()), variance


def _by_loop(listing: Listing, pi: Tensor | nn.Module, policy: Tensor) -> Loop:
    def by_logits(objective: Tensor, leaf: Tensor) -> Tensor:
        return through_softmax(policy, torch.autograd.grad(objective, leaf)[0])

    if not isinstance(pi, nn.Module):
        return Loop(listing, lambda: policy.detach().requires_grad_(), by_logits)
    return Loop(listing, pi, lambda own, _: joined(grad_or_zeros(own, trainable(pi))))


def _mean_and_variance(pieces: Iterable[Piece], in_coordinates: Callable[[Tensor], Tensor]) -> tuple[Tensor, float]:
    """Of the gradients, whose variance is that of their coordinates. Each piece is measured from its own mean."""
    mean, spread, shares, centres = torch.zeros((), dtype=torch.float64), 0.0, [], []
    for chances, _, gradients in pieces:
        vectors = in_coordinates(gradients := gradients.cpu().double())
        mean = mean + torch.tensordot(chances, gradients, 1)
        shares.append(chances.sum())
        centres.append(chances @ vectors / shares[-1].clamp(min=1e-300))
        spread += float(chances @ (vectors - centres[-1]).square().sum(-1))
    weights, means = torch.stack(shares), torch.stack(centres)
    return mean, spread + float(weights @ (means - weights @ means).square().sum(-1))
