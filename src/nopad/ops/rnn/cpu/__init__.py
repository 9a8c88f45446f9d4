"""The recurrent engine for the CPU.

A task runs one direction of a group of sequences in lockstep, so threads never meet between steps.
One time loop serves every cell, forward, and one backward. `cells` holds all that differs.
"""
