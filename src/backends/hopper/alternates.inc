// Forward in a second size, for calls that it pads less or spreads more evenly. The columns are those of Tiling.
{Job::forward, Family::plain,    64,  64, 4,  64, 2, 4, 4, 0, overlapped},
{Job::forward, Family::plain,   128, 128, 2, 128, 2, 2, 3, 0, paced | overlapped},
{Job::forward, Family::lean,     64,  64, 4,  64, 2, 4, 4, 0, 0},
// These serve calls that the usual row cannot take: those with a block-sparse mask, a bias or dropout.
{Job::forward, Family::plain,    64,  64, 2, 128, 2, 4, 4, 0, paced | overlapped},
{Job::forward, Family::lean,     64,  64, 3, 128, 2, 2, 2, 2, ping_pong_pv},
{Job::forward, Family::lean,     64,  64, 2, 128, 2, 3, 3, 2, ping_pong_pv | overlapped},
{Job::forward, Family::lean,    128, 128, 3,  96, 2, 2, 2, 0, ping_pong_pv},
{Job::forward, Family::lean,    128, 128, 2, 128, 1, 2, 2, 2, ping_pong | ping_pong_pv | paced | overlapped},
