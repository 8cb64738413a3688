"""What is sent to one target. `plan.py` states the order of the stages."""
