"""Turns each fused group into a routine, by posing it as a problem for a schedule."""
