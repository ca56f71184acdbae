"""The worker: it leases tasks from a run, follows the run's weights, and sends back records.

The modules here serve any workload. What a workload computes is behind `actor.Actor`, in a subpackage such as `text`.
"""
