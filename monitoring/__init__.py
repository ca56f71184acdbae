"""Showing a run to people: terminal views, the HTML report, Prometheus metrics, Grafana boards and notifications.

The views read the run's `Summary` and its journals, and never change the run.
"""
