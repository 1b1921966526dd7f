"""The review-and-fix loop: rounds, reproduction, adversaries, fixes and the advisor."""
