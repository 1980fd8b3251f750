"""Accuracy evaluation, load tests and their reports. All reach the server over HTTP."""
