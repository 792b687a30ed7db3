"""The real dispatcher, policy, registry and supervisor on a virtual clock. Only Serve and Locust are played.

`python -m tests.simulation 2000` runs that many seeded schedules of faults, and prints what went wrong in them.
"""
