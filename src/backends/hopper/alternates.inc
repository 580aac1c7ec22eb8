// Forward in a second size, for calls that it pads less or spreads more evenly. The columns are those of Tiling.
{Job::forward, Family::plain,    64,  64, 4,  64, 2, 4, 4, 0, overlapped},
{Job::forward, Family::plain,   128, 128, 2, 128, 2, 2, 3, 0, paced | overlapped},
