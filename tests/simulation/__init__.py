"""Sweeps on fake machines with a fake clock. Everything in a schedule follows from its seed.

The decisions are the product's own: the coordinator and its placers, the supervisor's `Stopping`, the device locks'
`DeviceTurns`, and the resume's `Planner`. The fakes stand in for threads, processes, sockets and the disk.

    schedule.py   draws the machines, the sweeps and their jobs
    troubles.py   signals, cancels, kills and lost nodes
    launcher.py   one run of a sweep: the coordinator with its client and its job store
    engine.py     grants resources, as Ray does
    node.py       a machine, and a launcher's node on it
    worker.py     one attempt's part on a node
    rank.py       the user's script
    checks.py     what must hold, judged by what the ranks really did
    world.py      the clock and the dice
"""
