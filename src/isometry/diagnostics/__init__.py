"""Diagnosis of a traced model: statistics, the checks that read them, reports and the monitor."""
