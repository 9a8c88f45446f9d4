"""The recurrent engine for the CPU.

`plan` shares a batch among the threads, as groups of sequences that advance in lockstep.
One time loop serves every cell, forward, and one backward. `cells` holds all that differs.
"""
