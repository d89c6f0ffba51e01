"""State reduction: Gaussian elimination that never subtracts. docs/solver.md explains the method.

A *graph* has a node for each state, a *hub* through which episodes restart, and the *ground*. A *link* has a
tail, a head and a weight w ≥ 0. Its matrix L is given by (Lx)_i = Σ_{links i→j} w (x_i − x_j), with x = 0 on
the ground. Every quantity is one of three things:

    values       x with L x = b
    visits       y with Lᵀ y = c
    differences  x_head − x_tail for each link, accurate even where x is huge
"""

#: Underflow moves a weight by 1e-308 at most, which moves a result by that times the expected time to reach
#: the ground. Past this time the work is redone with a separate exponent. It leaves room for two derivatives.
LONGEST_TIME = 1e100

#: Up to this γ, the condition number of L is at most 2,000, so subtracting loses three digits at most.
WELL_CONDITIONED = 0.999
