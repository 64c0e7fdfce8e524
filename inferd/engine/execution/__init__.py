"""Carries out the scheduler's commands on one rank's device."""
