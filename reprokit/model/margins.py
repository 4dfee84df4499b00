"""How many times larger than rounding a difference must be, for each conclusion that is drawn from its size."""


class Margin:
    UNCONFIRMED = 3  # to be a finding although only the program's own run shows it
    KEPT_IN_A_REPRO = 8  # a search for any difference would slide towards the edge of rounding
    OF_A_STEP = 10  # to blame a pass or a kernel
    OF_A_LARGE_GRAPH = 10  # for its rounding to be measured, which takes many times as long as all else
    OF_A_WHOLE_CALL = 30  # which piles up the rounding of all its graphs
    OF_ANOTHER_SIDE = 30  # for it to be no excuse that the other side is nearer to float64
