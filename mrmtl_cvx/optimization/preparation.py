"""The versions of a problem that one call works with. None outlives the call, or a `cp.Parameter`'s value."""

from functools import cached_property, partial

from ..modeling import Problem
from ..modeling.loss_compiler import CompiledLoss, compile_loss
from ..modeling.terms.declared import DeclaredLoss, check_separate_blocks, declare_term, is_builtin
from ..modeling.terms.losses import Loss
from .definitions import define_problem


class PreparedProblem:
    """A problem, with its terms in the form that each part of the package needs.

    Args:
        problem: the user's problem.
        use_numpy_methods: whether `accelerated` uses the NumPy methods of the user's terms.
    """

    def __init__(self, problem: Problem, use_numpy_methods: bool = True) -> None:
        if not isinstance(problem, Problem):
            raise TypeError(f"problem must be a Problem, not {type(problem).__name__}")
        self.original = problem
        terms = [term.transform_term(declare_term) for term in (*problem.constraints, *problem.penalties)]
        self.user_terms = [
            old for old, new in zip((*problem.constraints, *problem.penalties), terms) if old is not new
        ]
        self.accelerating_terms: list[object] = []
        if use_numpy_methods:
            self.accelerating_terms += [
                term for term in self.user_terms if term.on == "W" and term.supports_fast_backend
            ]
            if problem.loss.supports_fast_backend and _is_user_loss(problem.loss):
                self.accelerating_terms.append(problem.loss)

    @cached_property
    def declared(self) -> Problem:
        """For verification's fast solvers: a user's term is only its CVXPY expression."""
        return self._adapt_terms(self._declared_loss, use_prox=False)

    @cached_property
    def accelerated(self) -> Problem:
        """For the fast solvers of a fit: a user's term also has its NumPy methods."""
        if not self.accelerating_terms:
            return self.declared
        loss = self.original.loss
        return self._adapt_terms(loss if loss.supports_fast_backend else self._declared_loss, use_prox=True)

    @cached_property
    def defined(self) -> Problem:
        """For the certificates and the reference: `declared`, without the built-in terms' fast methods."""
        return define_problem(self.declared)

    @cached_property
    def uncompiled(self) -> PreparedProblem:
        """For the reference, which must not depend on the loss compiler."""
        loss = self.declared.loss
        if not isinstance(loss, CompiledLoss):
            return self
        return PreparedProblem(self.declared.replace(loss=DeclaredLoss(loss.declared)))

    @cached_property
    def _declared_loss(self) -> Loss:
        loss = self.original.loss
        if not _is_user_loss(loss):
            return loss
        return compile_loss(loss, self.original.y) or DeclaredLoss(loss)

    def _adapt_terms(self, loss: Loss, use_prox: bool) -> Problem:
        problem = self.original
        if loss is problem.loss and not self.user_terms:
            return problem
        adapt_term = partial(declare_term, use_prox=use_prox)
        adapted = problem.replace(
            loss=loss,
            constraints=[term.transform_term(adapt_term) for term in problem.constraints],
            penalties=[term.transform_term(adapt_term) for term in problem.penalties],
        )
        check_separate_blocks(adapted)
        return adapted


def _is_user_loss(loss: Loss) -> bool:
    return not is_builtin(loss) and not isinstance(loss, DeclaredLoss | CompiledLoss)
