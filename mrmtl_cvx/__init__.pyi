# The public names. `__init__.py` reads this file, and imports each name on its first use.
from . import (
    datasets as datasets,
    metrics as metrics,
    model_selection as model_selection,
    plot as plot,
    testing as testing,
)
from .baselines.comparison import compare as compare
from .baselines.methods import (
    clustered_model as clustered_model,
    clustered_mtl as clustered_mtl,
    regmtl as regmtl,
    single_task as single_task,
)
from .baselines.side_by_side import side_by_side as side_by_side
from .baselines.single_task_features import SingleTaskFeatures as SingleTaskFeatures
from .errors import (
    ConvergenceWarning as ConvergenceWarning,
    InfeasibleError as InfeasibleError,
    NoRowsError as NoRowsError,
    NotConvexError as NotConvexError,
    SolverError as SolverError,
    TooLargeError as TooLargeError,
)
from .estimators import (
    MRMTLClassifier as MRMTLClassifier,
    MRMTLClassifierCV as MRMTLClassifierCV,
    MRMTLRegressor as MRMTLRegressor,
    MRMTLRegressorCV as MRMTLRegressorCV,
)
from .io.model_file import load as load, save as save
from .modeling import Problem as Problem
from .modeling.graphs.edges import Edge as Edge, Edges as Edges
from .modeling.graphs.priors import (
    Adjacency as Adjacency,
    Chain as Chain,
    Clusters as Clusters,
    Complete as Complete,
    EdgeList as EdgeList,
    Prior as Prior,
)
from .modeling.terms.constraints import (
    Constraint as Constraint,
    CustomConstraint as CustomConstraint,
    DegreeBounds as DegreeBounds,
    EdgeBounds as EdgeBounds,
    ForbidEdges as ForbidEdges,
    TotalDegree as TotalDegree,
    WeightBounds as WeightBounds,
)
from .modeling.terms.losses import (
    Absolute as Absolute,
    Binomial as Binomial,
    CustomLoss as CustomLoss,
    EpsilonInsensitive as EpsilonInsensitive,
    Hinge as Hinge,
    Huber as Huber,
    KinkedLoss as KinkedLoss,
    Logistic as Logistic,
    Loss as Loss,
    Poisson as Poisson,
    Quantile as Quantile,
    SmoothLoss as SmoothLoss,
    Squared as Squared,
    SquaredHinge as SquaredHinge,
)
from .modeling.terms.losses import (
    Expectile as Expectile,
    Gamma as Gamma,
    NegativeBinomial as NegativeBinomial,
    Tweedie as Tweedie,
)
from .modeling.terms.multinomial import Multinomial as Multinomial
from .modeling.terms.ordinal import Ordinal as Ordinal
from .modeling.terms.penalties import (
    L1 as L1,
    L21 as L21,
    CustomPenalty as CustomPenalty,
    LogDegree as LogDegree,
    Penalty as Penalty,
    TraceNorm as TraceNorm,
)
from .optimization.certificates import BlockCertificate as BlockCertificate, Certificate as Certificate
from .optimization.cross_check import CrossCheck as CrossCheck, cross_check as cross_check
from .optimization.path import Path as Path, path as path
from .optimization.solution import Solution as Solution, StationaryPoint as StationaryPoint
from .optimization.solve import solve as solve
from .optimization.steps import (
    certify as certify,
    l_model as l_model,
    l_step as l_step,
    project_laplacian as project_laplacian,
    w_model as w_model,
    w_step as w_step,
)

__version__: str
