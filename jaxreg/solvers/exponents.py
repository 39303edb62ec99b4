"""The solvers' tolerances that are powers of the dtype's epsilon, as in `eps**exponents.MAX_CONDITION`.

A power is a fraction of the digits, so one serves both dtypes: 0.5 is 1e-8 in float64 and 3e-4 in float32. A negative
one bounds a condition number by the fraction of the digits that it may cost.
"""

# These bound condition numbers.
MAX_CONDITION = -0.65  # A batched Newton step needs a third of its digits, or it would not contract.
MAX_INDEFINITE_CONDITION = -0.45  # A loss that is not convex has slopes far above its curvature, which round too.
MAX_UNCLIPPED_CONDITION = -0.4  # An indefinite family's true Hessian is the faster only while it is safely positive.
MAX_GRAM_CONDITION = -0.32  # The normal equations are not refined, so they must keep two thirds of the digits.
RESTART_CONDITION = -0.5  # The fallback's basis is no longer orthogonal enough, so it restarts in a new one.
TRUSTED_CONDITION = -0.25  # Beyond this, rounding could fake convergence, so a fresh basis must confirm it.
COLLINEAR_GROUPS = -0.6  # A group lasso's damping hides any greater condition, so its columns count as collinear.
SINGULAR_JACOBIAN = -0.85  # Beyond this, the KKT system has a flat direction, and its derivative needs damping.

# These decide when to stop, and what is zero.
ALLOWED_RISE = 0.5  # The line search forgives this relative rise in the objective, which rounding could explain.
NEGLIGIBLE_STEP = 0.75  # A relative step this small cannot spoil the objective that is extrapolated over it.
EDGE_DISTANCE = 0.65  # A fit only nears the edge of eta's range, so within this relative distance it is on it.
MEAN_OF_ONES = 0.6  # A mean this near 1 is 1, or a response of all ones would round to a fit that looks finite.
ZERO_IN_DIRECTION = 0.5  # Smaller entries of a null or separating direction are rounding, and must name no column.
MIN_SHARED_VARIANCE = 0.25  # Below this fraction of the mean square, a variance from shared moments has cancelled.
MIN_SPREAD = 0.25  # The least norm counts a standard column as spreading this much, lest a constant one cost nothing.

# These keep a matrix regular.
CG_DAMPING = 0.7  # It keeps conjugate gradients finite on collinear columns, and is well below the tolerance.
JACOBIAN_DAMPING = 0.6  # It keeps a derivative finite along a flat direction, and hardly biases the others.
LEVERAGE_RIDGE = 1.25  # It is far above a null direction's squared rounding, and below any true direction's curvature.
MIN_WORKING_WEIGHT = 3  # A row whose curvature has underflowed keeps this weight, so that its columns still vary.

# These are the interior-point method's.
DUAL_RESIDUAL = 0.55  # Dual feasibility can be met only this closely, as the KKT system worsens near the optimum.
TIED_DUAL_RESIDUAL = 0.45  # Ties under a ridge term resolve only as the gap's root, and rounding then grows.
MIN_ROOT_WEIGHT = 0.3  # Light rows tighten those two by the root of their weight, but not past what can be met.
RECOMPUTE_GAP = 0.25  # Above this gap, outliers can make the iterates' rounding huge, so residuals are recomputed.
BOUNDARY_CLEARANCE = 0.35  # A step stops this fraction short of the boundary, so that no slack rounds to 0.

# These finish a group lasso.
GROUP_SMOOTHING = 1.25  # The norms' smoothing ends below rounding, so that it biases no coefficient.
GROUP_DAMPING = 2 / 3  # It lets the Cholesky factor exist on collinear columns, and hardly slows the steps.
GROUP_STEP = 0.75  # A smaller relative step is mostly rounding, and ends the iteration.
ZERO_GROUP = 0.75  # Smoothing leaves an inactive group only near 0, so below this relative norm it is put there.

# These are a scan's. Each of the first three is a fraction of a sum of squares.
MIN_UNEXPLAINED = 0.3  # What a projection leaves is a difference of sums, which cancels if it is smaller.
DISTINCT_CANDIDATE = 0.75  # With less than this outside the other columns, a candidate needs the fallback.
COLLINEAR_CANDIDATE = 1.7  # With less than this, only rounding lies outside them, and it has no effect to estimate.
MAX_GAP_FACTOR = -0.2  # A greater inverse Cholesky factor means that missing rows have left the columns near collinear.

# These differentiate a loss with a kink, as if springs held the rows. The first three are in typical residuals.
RESIDUAL_ROUNDING = 0.5  # The typical residual is taken so large that rounding is at most this fraction of it.
ON_THE_FIT = 0.42  # A smaller residual is one that the interior point was taking to 0.
RIDGE_SPRING_GIVE = 0.57  # Under a ridge term the stiff springs' forces matter, so their stretch must exceed rounding.
WEAK_SPRING = 0.55  # Weak springs have this fraction of the others' stiffness, and so decide only what those leave.
MAX_SPRING_OVER_RIDGE = -0.1  # That stiffness is capped at this multiple of the ridge, which must outweigh them.
