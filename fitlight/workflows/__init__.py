"""The explain loop and the evaluation loop, which Python, Lightning and the commands all call."""
